"""A research agent whose workers search a folder of Chinese documents.

The model is a script, so no key is needed; the searches are real. With --real, it is QUIESCE_MODEL.
"""

import json
import sys
from pathlib import Path

from quiesce import Agent, Worker
from quiesce.testing import ScriptedModel, call, unmarked
from quiesce.tools.builtin import document_searcher

QUESTIONS = ["年假有几天？", "出差住宿能报销多少？", "每周可以远程办公几天？"]


def read(prompt):
    """Workers run side by side and share a script, so each reply goes by its prompt, not by its turn."""
    if prompt[-1].type != "tool":
        return call("search_documents", query=next(each for each in QUESTIONS if each in prompt[-1].text), k=1)
    best = json.loads(unmarked(prompt[-1]))[0]
    return f"{best['text'].splitlines()[-1]}（{Path(best['path']).name}）"


def summarise(prompt):
    return "\n".join(worker["summary"] for worker in json.loads(unmarked(prompt[-1])))


real = "--real" in sys.argv
lead = None if real else ScriptedModel([call("delegate", tasks=QUESTIONS, worker="reader"), summarise])
reader = None if real else ScriptedModel([read] * 2 * len(QUESTIONS))
search = document_searcher([Path(__file__).parent / "research_docs"])

agent = Agent(
    lead,
    instructions="把每个问题交给一个 reader，再汇总答案，并注明出处。",
    workers={"reader": Worker("用中文关键词检索文档，报告事实和文件名。", tools=[search], model=reader)},
)
run = agent.run_sync("请查阅员工手册：" + "".join(QUESTIONS))
print(run.answer)
print(f"{run.status}, with {len(run.workers)} workers")
