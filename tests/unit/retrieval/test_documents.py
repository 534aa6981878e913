"""Indexing and retrieval in the `search_documents` tool."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import docx
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from support.checks import find_on_disk, run_cli, wait_until
from support.embeddings import FakeEmbeddings, embed_text
from support.site import build_pdf

from quiesce import Agent, ConfigError
from quiesce.retrieval.index import Passage, PassageIndex
from quiesce.retrieval.parsers import chunks
from quiesce.retrieval.tokenizer import hash_terms
from quiesce.testing import ScriptedModel, call
from quiesce.tools.builtin import document_searcher


@pytest.fixture
def docs_directory():
    (directory := Path("docs")).mkdir()
    return directory


async def search_paths(agent, query, **args):
    result = await agent.call("search_documents", query=query, **args)
    assert result.status == "ok", result.message
    return [hit["path"] for hit in result.data]


async def test_supported_formats_and_encodings_are_indexed(docs_directory):
    (docs_directory / "手册").mkdir()
    (docs_directory / "手册/假期.md").write_text(
        "# 假期\n\n## 年假\n\n员工每年有十五天带薪年假。\n\n## 病假\n\n需要证明。", "utf-8-sig", newline="\r\n"
    )
    (docs_directory / "Cafe\u0301.TXT").write_text("The cafe\u0301 serves cre\u0300me.", "utf-16")
    (docs_directory / "page.html").write_bytes("<meta charset=gbk><h1>停车</h1><p>车位在地下二层。</p>".encode("gbk"))
    (docs_directory / "scan.pdf").write_bytes(build_pdf("Cover", "Badges open the north door", "报销需要发票"))
    word_document = docx.Document()
    word_document.add_heading("Travel", 1)
    word_document.add_table(1, 2).rows[0].cells[0].text = "Hotels cost 120"
    word_document.save(docs_directory / "travel.docx")
    async with Agent(tools=[document_searcher(docs_directory)]) as agent:
        texts_by_section = {}
        for query in ("带薪", "CRÈME", "车位", "opening doors", "发票", "hotel"):
            (hit,) = (await agent.call("search_documents", query=query, k=1)).data
            texts_by_section[hit["path"], hit["section"]] = hit["text"]
        assert await search_paths(agent, "zebra") == []
    assert texts_by_section["docs/手册/假期.md", "假期 > 年假"] == "# 假期\n\n## 年假\n\n员工每年有十五天带薪年假。"
    assert list(texts_by_section)[1:] == [
        *(("docs/Cafe\u0301.TXT", ""), ("docs/page.html", "停车")),
        *(("docs/scan.pdf", "page 2"), ("docs/scan.pdf", "page 3"), ("docs/travel.docx", "Travel")),
    ]


async def test_unreadable_file_is_reported_and_skipped(docs_directory, tmp_path):
    (tmp_path / "private.md").write_text("word")
    os.symlink(tmp_path / "private.md", docs_directory / "link.md")
    os.mkfifo(docs_directory / "pipe.txt")
    files = {"good.md": b"word", "bad.pdf": b"word", "bad.docx": b"PKword", "old.txt": "word 中文".encode("gbk")}
    for name, data in {**files, "old.doc": b"", "~$lock.docx": b"", ".hidden.md": b"word", "empty.md": b""}.items():
        (docs_directory / name).write_bytes(data)
    model = ScriptedModel([call("search_documents", query="word"), "Done."])
    async with Agent(model, tools=[document_searcher(docs_directory)]) as agent:
        notices = [(event.kind, event.text) for event in (await agent.run("Go")).events if event.type == "notice"]
        assert notices[0] == ("progress", "Indexing documents: 0 of 5 files.")
        reported_paths = [text.split()[0] for kind, text in notices if kind == "warning"]
        assert reported_paths == [f"docs/{name}" for name in ("bad.docx", "bad.pdf", "link.md", "old.doc", "old.txt")]
        assert await search_paths(agent, "word") == ["docs/good.md"]
        (docs_directory / "old.txt").write_text("word 中文")
        assert await search_paths(agent, "中文") == ["docs/old.txt"]


async def test_edits_and_deletions_are_indexed_incrementally(docs_directory, home):
    (docs_directory / "a.md").write_text("# One\n\nA cat sleeps.\n\n# Two\n\nA dog barks.")
    (docs_directory / "b.md").write_text("A fish swims in the aquarium.")
    embeddings = FakeEmbeddings()
    async with Agent(tools=[document_searcher(docs_directory, embeddings=embeddings)]) as agent:
        assert await search_paths(agent, "鱼在哪里", k=1) == ["docs/b.md"] and len(embeddings.embedded) == 3
        assert find_on_disk(home / "index", "aquarium")
        original_stat = (docs_directory / "a.md").stat()
        (docs_directory / "a.md").write_text("# One\n\nA cat sleeps.\n\n# Two\n\nA dog howls.")
        os.utime(docs_directory / "a.md", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
        (docs_directory / "b.md").unlink()
        assert [hit["section"] for hit in (await agent.call("search_documents", query="howling")).data] == [
            "Two",
            "One",
        ]
        assert embeddings.embedded[3:] == ["# Two\n\nA dog howls."] and not find_on_disk(home / "index", "aquarium")
    async with Agent(
        tools=[document_searcher(docs_directory, embeddings=(new_embeddings := FakeEmbeddings()))]
    ) as agent:
        assert await search_paths(agent, "猫", k=1) == ["docs/a.md"] and not new_embeddings.embedded


async def test_index_stores_no_secret_and_recovers_from_corruption(docs_directory, home):
    key, custom_secret = "sk-proj-" + "Abc123" * 6, "our own little secret"
    (docs_directory / "setup.md").write_text(f"Deploy with {key} and {custom_secret}.")
    async with Agent(tools=[document_searcher(docs_directory)], secrets=[custom_secret]) as agent:
        assert (
            await search_paths(agent, "deploy") == ["docs/setup.md"]
            and not find_on_disk(home, key)
            and not find_on_disk(home, custom_secret)
        )
        shutil.rmtree(home / "index")
        assert await search_paths(agent, "deploy") == ["docs/setup.md"]
        (file,) = (home / "index").iterdir()
        assert file.stat().st_mode & 0o077 == 0
        file.write_bytes(b"damaged" * 1000)
        assert await search_paths(agent, "deploy") == ["docs/setup.md"]


async def test_two_agents_share_index(docs_directory):
    for number in range(30):
        (docs_directory / f"{number}.md").write_text(f"Note n{number}")
    first, second = (Agent(tools=[document_searcher(docs_directory)]) for _ in range(2))
    for _ in range(2):
        results = await asyncio.gather(*(search_paths(agent, "note", k=50) for agent in (first, second, first)))
        assert [len(paths) for paths in results] == [len(set(results[0]))] * 3 == [30] * 3
        (docs_directory / "3.md").write_text("Note, changed")


@pytest.mark.parametrize("file_count", [1, 10])
async def test_indexing_stops_on_cancel_and_resumes(docs_directory, file_count):
    class BlockingEmbeddings(FakeEmbeddings):
        is_blocking = True

        async def aembed_documents(self, texts):
            await asyncio.sleep(600 if self.is_blocking and len(self.embedded) >= 256 else 0)
            return self.embed_documents(texts)

    for file_index in range(file_count):
        (docs_directory / f"{file_index}.md").write_text(
            "".join(f"# Note {n}\nText\n" for n in range(file_index, 300, file_count))
        )
    model, embeddings = ScriptedModel([call("search_documents", query="note")]), BlockingEmbeddings()
    async with Agent(model, tools=[document_searcher(docs_directory, embeddings=embeddings)]) as agent:
        run = await agent.start("Go")
        await wait_until(lambda: len(embeddings.embedded) >= 256)
        await asyncio.sleep(0.3)
        assert (await run.cancel()).receipt.clean
        embeddings.is_blocking = False
        assert await search_paths(agent, "290", k=1) == ["docs/0.md"] and len(embeddings.embedded) == 300


def test_endpoint_embeddings_fall_back_to_keyword_search(docs_directory, site, monkeypatch):
    async def handle_embeddings(request):
        texts = (await request.json())["input"]
        data = [{"index": index, "embedding": embed_text(text)} for index, text in enumerate(texts)]
        return {"data": data[::-1]} if len(texts) <= 10 else web.Response(status=400)

    for name in ("cat", "dog", *range(20)):
        (docs_directory / f"{name}.md").write_text(f"About a {name}.")
    Path("quiesce.yaml").write_text(
        f"model: {{base_url: '{site.url}/v1'}}\ntools:\n  search_documents: {{paths: docs, embeddings: e5}}"
    )
    monkeypatch.setenv("OPENAI_API_KEY", "the-endpoints-key")

    def search_sync(query):
        return asyncio.run(search_paths(Agent.from_config("quiesce.yaml"), query, k=1))

    fallback_result = run_cli("index")
    assert (
        "keywords alone" in fallback_result.stderr
        and "404" in fallback_result.stderr
        and search_sync("dog") == ["docs/dog.md"]
    )
    site["/v1/embeddings"] = handle_embeddings
    assert json.loads(run_cli("index", "--json").stdout) == {"files": 22, "skipped": []}
    assert search_sync("狗") == ["docs/dog.md"] and site.requests[-1].json["model"] == "e5"
    assert site.requests[-1].headers["Authorization"] == "Bearer the-endpoints-key"


async def test_embedding_failure_of_one_passage_does_not_affect_others(docs_directory):
    class RejectingEmbeddings(FakeEmbeddings):
        def embed_documents(self, texts):
            assert "Poison" not in texts
            return super().embed_documents(texts)

    (docs_directory / "cat.md").write_text("A cat.")
    agent = Agent(tools=[document_searcher(docs_directory, embeddings=RejectingEmbeddings())])
    assert await search_paths(agent, "猫") == ["docs/cat.md"]
    (docs_directory / "bad.md").write_text("Poison")
    assert await search_paths(agent, "猫") == ["docs/cat.md"] and await search_paths(agent, "poison", k=1) == [
        "docs/bad.md"
    ]


async def test_sources_have_distinct_paths_and_listed_file_may_be_deleted(tmp_path):
    for name in ("hr/docs/x.md", "it/docs/x.md", "note.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("GitHub URLs")
    agent = Agent(tools=[document_searcher([tmp_path / name for name in ("hr/docs", "it/docs", "note.md")])])
    (tmp_path / "note.md").unlink()
    for query in ("github", "url"):
        assert sorted(await search_paths(agent, query)) == ["hr/docs/x.md", "it/docs/x.md"]


def test_missing_directory_error_suggests_similar_name(docs_directory):
    with pytest.raises(ConfigError, match="Did you mean 'docs'"):
        document_searcher("doc")


MARKDOWN_BLOCKS = [
    "# Head\n",
    "## 小节\n",
    "\n",
    "Word one. " * 70,
    "汉字" * 700,
    "```\n# code\n",
    "- item\n",
    "x" * 2500,
    "Title\n===\n",
]


@given(st.lists(st.sampled_from(MARKDOWN_BLOCKS), max_size=12).map("".join))
def test_chunks_preserve_text_and_respect_size_limit(text):
    text_chunks = chunks.chunk_markdown(text)
    assert "".join("".join(chunk.text for chunk in text_chunks).split()) == "".join(text.split())
    assert all(
        len(chunk.text.encode()) <= chunks.MAX_BYTES * 1.1 and "# code" not in chunk.section[:6]
        for chunk in text_chunks
        if "=" not in text
    )


def test_each_chunk_of_long_table_repeats_header():
    table_chunks = chunks.chunk_markdown(
        "| City | Rate |\n|-|-|\n" + "".join(f"| Town {n} | {n} |\n" for n in range(400))
    )
    assert len(table_chunks) > 3 and all(
        chunk.text.startswith("| City") and chunk.text.count("City") == 1 for chunk in table_chunks
    )


@given(st.lists(st.tuples(st.lists(st.text("abc ", max_size=12), max_size=4), st.sets(st.integers(0, 30))), max_size=8))
def test_incremental_index_ranks_like_bulk_index(steps):
    incremental_index, passages, passage_count = PassageIndex(), [], 0
    for texts, removed_ids in steps:
        incremental_index.add(
            new_passages := [
                Passage(passage_count + offset, hash_terms(text), None) for offset, text in enumerate(texts)
            ]
        )
        passages, passage_count = (
            [passage for passage in [*passages, *new_passages] if passage.id not in removed_ids],
            passage_count + len(new_passages),
        )
        incremental_index.retain_ids([passage.id for passage in passages])
    (bulk_index := PassageIndex()).add(passages)
    assert incremental_index.find_passages(hash_terms("b ab c"), None, 99, list) == bulk_index.find_passages(
        hash_terms("b ab c"), None, 99, list
    )
