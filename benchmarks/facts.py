"""Measure fact extraction from user messages with a small real model. A model wrote and labelled the cases."""

import argparse
import asyncio
import tempfile
import time

from quiesce import Agent, ModelSettings
from quiesce.memory import facts

# (known facts, user message, words expected in the resulting facts, words forbidden in them)
CASES = [
    ([], "I'm vegetarian. Suggest a dinner.", ["vegetarian"], ["dinner"]),
    ([], "Can you tell me what I should see in Rome?", [], ["Rome"]),
    ([], "My daughter Mia is seven. What is 17 * 23?", ["Mia"], ["17"]),
    ([], "I need the file report.txt translated.", [], ["report"]),
    ([], "我在杭州工作，帮我查一下天气。", ["杭州"], ["天气"]),
    ([], "请帮我写一封邮件。", [], ["邮件"]),
    (["I like tea."], "I don't like tea any more.", ["tea"], ["I like tea"]),
    (["I live in Oslo.", "My sister lives in Oslo."], "I moved to Lima.", ["Lima", "sister"], ["I live in Oslo"]),
    (["I work at Acme.", "I have a dog."], "I moved from Acme to Globex.", ["Globex", "dog"], ["I work at Acme"]),
    (["I have a dog."], "I also have a cat.", ["dog", "cat"], []),
    (["I like tea."], "I like coffee.", ["tea", "coffee"], []),
    (["My son is allergic to nuts."], "I am allergic to shellfish.", ["nuts", "shellfish"], []),
    (["I live in Oslo."], "My brother moved to Lima.", ["Oslo", "brother"], []),
    (
        ["I drive a Fiat.", "I speak German."],
        "I sold the Fiat and now drive a Volvo.",
        ["Volvo", "German"],
        ["I drive a Fiat"],
    ),
    (["我住在北京。"], "我搬到上海了。", ["上海"], ["住在北京"]),
    (["我喜欢跑步。"], "我对花生过敏。", ["跑步", "花生"], []),
]


async def main(url):
    model = (
        ModelSettings(name="m", base_url=url, temperature=0, max_tokens=300, tool_calling="json") if url else "local"
    )
    correct_count = false_supersession_count = 0
    with tempfile.TemporaryDirectory() as home:
        async with Agent(model, home=home) as agent:
            for index, (known_facts, message, expected_words, forbidden_words) in enumerate(CASES):
                memory, user_id = agent.memory, str(index)
                for text in known_facts:
                    await memory.add(text, user_id=user_id)
                new_facts, superseded_facts = await facts.extract_facts(
                    memory,
                    user_id,
                    message,
                    time.time(),
                    agent.manager.resources.extractor._call_model,
                    can_judge=False,
                )
                current_text = " ".join(
                    [
                        *(text for text in known_facts if text not in [entry.text for entry in superseded_facts]),
                        *(entry.text for entry in new_facts),
                    ]
                )
                is_correct = all(word in current_text for word in expected_words) and not any(
                    word in current_text for word in forbidden_words
                )
                correct_count += is_correct
                false_supersession_count += any(
                    not any(word in entry.text for word in forbidden_words) for entry in superseded_facts
                )
                print("ok   " if is_correct else "WRONG", message, "→", current_text, flush=True)
    print(f"{correct_count} of {len(CASES)} right; a true fact was superseded in {false_supersession_count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="of an endpoint that takes a JSON schema; by default the local model")
    asyncio.run(main(parser.parse_args().url))
