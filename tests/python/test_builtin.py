"""`markitdown` on real documents, and the built-in options through MCP and the client."""

import functools
import http.server
import threading

import docx
import openpyxl
import pptx
import pytest
import sandboxctl
from conftest import ctl
from mcp.types import ElicitResult
from reportlab.pdfgen.canvas import Canvas
from test_mcp import PNG, REVISIONS, stdio, text

pytestmark = pytest.mark.anyio
DOCUMENTS = "documents = true\nsandbox.toolchains = ['python']\npermissions.mode = 'allow_all'\n"
FORM = [
    {"question": "Colour?", "choices": ["red", "blue"]},
    {"question": "Days?", "choices": ["Mon", "Tue"], "multiple": True},
    {"question": "Why?"},
]


@pytest.fixture
def documents(tmp_path):
    folder = tmp_path / "documents"
    folder.mkdir()
    page = Canvas(str(folder / "a.pdf"))
    page.drawString(70, 700, "Café on a page")
    page.save()
    letter = docx.Document()
    letter.add_heading("Café 报告", 1)
    letter.save(folder / "a b.docx")
    book = openpyxl.Workbook()
    for row in [["Item", "Count"], ["Café", 42]]:
        book.active.append(row)
    book.save(folder / "-a.XLSX")
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = "Café on a slide"
    deck.save(folder / "a.pptx")
    (folder / "a.csv").write_text("Item,Count\r\nCafé,7\r\n", encoding="utf-16")
    (folder / "a.txt").write_text("Café as text", encoding="utf-8-sig")
    return folder


@pytest.fixture
def site(documents):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.path = "/" + self.path.rsplit("/", 1)[1]
            self.do_GET()

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=documents))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"127.0.0.1:{server.server_port}"
    server.shutdown()


def test_each_kind_of_document_is_converted_and_a_damaged_one_is_named(home, documents):
    (home / "config.toml").write_text(f"[profile.default]\n{DOCUMENTS}permissions.deny = ['read(private.txt)']")
    whole = {path.name: path.read_bytes() for path in documents.iterdir()}
    damaged = {"cut.docx": whole["a b.docx"][:900], "cut.pdf": whole["a.pdf"][:300], "page.xlsx": b"<html>Sign in"}
    with sandboxctl.connect().create() as box:
        for name, data in (whole | damaged | {"private.txt": b"x", "old.txt": "crème brûlée".encode("cp1252")}).items():
            box.write_file(name, data)
        result = box.call("markitdown", files_url=[*whole, "absent.pdf"])
        for words in [
            "Café on a page",
            "# Café 报告",
            "| Café | 42 |",
            "# Café on a slide",
            "| Café | 7 |",
            "\nCafé as",
        ]:
            assert words in result.text
        assert "cannot convert absent.pdf" in result.text and not result.data["complete"]
        for name in damaged:
            result = box.call("markitdown", files_url=name)
            assert result.status == "error" and f"cannot convert {name}" in result.text and "damaged" in result.text
        assert box.call("markitdown", files_url="old.txt").text.startswith("crème brûlée")
        assert box.call("markitdown", files_url="private.txt").error.reason == "permission_denied"


def test_a_download_takes_the_guarded_way(home, site):
    profiles = f"[profile.default]\n{DOCUMENTS}[profile.open]\n{DOCUMENTS}web.allow_private = ['{site}']"
    (home / "config.toml").write_text(profiles)
    client = sandboxctl.connect()
    assert client.create().call("markitdown", files_url=f"http://{site}/a.pdf").error.reason == "blocked_address"
    box = client.create(profile="open")
    result = box.call("markitdown", files_url=f"http://{site}/a%20b.docx")
    assert "# Café 报告" in result.text and "untrusted" in result.text
    assert "404" in box.call("markitdown", files_url=f"http://{site}/absent.pdf").text
    assert box.call("markitdown", files_url="file:///etc/passwd").error.reason == "invalid_input"


async def test_each_tool_answers_over_mcp_and_so_do_its_bad_inputs(home, documents, site):
    (documents / "SKILL.md").write_text("---\nname: brew\ndescription: Makes tea.\n---\nBoil water.")
    (documents / "dot.png").write_bytes(PNG)
    (documents / "generations").write_text('{"data": [{"url": "/dot.png"}]}')
    (documents / "videos").write_text('{"id": "a", "status": "failed", "error": {"message": "no film"}}')
    model = f"{{ base_url = 'http://{site}', name = 'a' }}"
    (home / "config.toml").write_text(
        f"[profile.default]\n{DOCUMENTS}utilities = true\nmemory = true\nartifacts = true\n"
        f"knowledge.paths = ['{documents}']\nskills.paths = ['{documents}']\n"
        f"image_generation = {model}\nvideo_generation = {model}"
    )
    link = {"source": "A", "target": "A", "relation_type": "is"}
    miles = {"value": 1, "from_unit": "mile", "to_unit": "m"}
    async with stdio() as client:
        await text(client, "write", path="a.csv", content="a,b\n1,2\n")
        for tool, good, words, bad in [
            ("get_current_time", {}, "UTC", {"timezone_name": "Mars/Base"}),
            ("format_datetime", {"timestamp": 0}, "1970-01-01 00:00:00", {"timestamp": 1e99}),
            ("calculate", {"expression": "6 * 7"}, "42", {"expression": "9^9^9"}),
            ("unit_convert", miles, "1609.344", miles | {"to_unit": "blorp"}),
            ("save_memory", {"content": "likes tea"}, "Saved", {"content": ""}),
            ("search_memory", {"query": "tea"}, "likes tea", {}),
            ("create_memory_entity", {"name": "A", "entity_type": "b"}, "Created", {"name": "a", "entity_type": "b"}),
            ("update_memory_entity", {"name": "A", "description": "new"}, "new", {"name": "B", "description": "c"}),
            ("create_memory_relation", link, "A -is-> A", link | {"target": "B"}),
            ("get_memory_subgraph", {"entity_ids": ["A"]}, "A -is-> A", {"entity_ids": ["A"], "max_depth": 9}),
            ("forget_memory", {"id": "A"}, "Forgot", {"id": "A"}),
            ("search_knowledge", {"query": "boiling"}, "documents/SKILL.md:", {"query": ["a"]}),
            ("load_skill", {"name": "brew"}, "Boil water.", {"name": "../brew"}),
            ("markitdown", {"files_url": ["a.csv"]}, "| 1 | 2 |", {"files_url": []}),
            ("artifact", {"paths": ["a.csv"]}, "Kept", {"paths": ["absent"]}),
        ]:
            said = await text(client, tool, **good)
            assert words in said and not said.startswith("failed"), tool
            assert (await text(client, tool, **bad)).startswith("failed: error:"), tool
        _, image = (await client.call_tool("generate_image", {"prompt": "a dot"})).content
        assert image.mime_type == "image/png"
        assert "no film" in await text(client, "generate_video", prompt="a dot")
    api = sandboxctl.connect()
    table, picture = api.artifacts()
    assert (api.read_artifact(table.id), api.read_artifact(picture.name)) == (b"a,b\n1,2\n", PNG)
    api.remove_artifact(table.id)
    assert api.artifacts(table.sandbox) == [picture]


@pytest.mark.parametrize("revision", REVISIONS)
async def test_questions_are_answered_by_elicitation(home, revision):
    (home / "config.toml").write_text("profile.default = { sandbox = false, ask_user = true }")
    replies = [("accept", {"q01": "blue", "q02": ["Mon", "Tue"], "q03": "parce que"}), ("decline", None)]

    async def answer(context, form):
        assert [field["title"] for field in form.requested_schema["properties"].values()] == [
            "Colour?",
            "Days?",
            "Why?",
        ]
        action, content = replies.pop(0)
        return ElicitResult(action=action, content=content)

    async with stdio(mode=revision, elicitation_callback=answer) as client:
        said = await text(client, "ask_user", questions=FORM)
        assert all(words in said for words in ['"blue"', '["Mon","Tue"]', '"parce que"'])
        assert (await text(client, "ask_user", questions=FORM)).startswith("failed")


def test_an_orchestrator_answers_questions_and_divides_memory(home, serve):
    profile = "sandbox = false, ask_user = true, memory = true, permissions.allow = ['save_memory']"
    (home / "config.toml").write_text(f"profile.default = {{ {profile} }}")
    client = sandboxctl.connect(serve(), token=ctl("token", "create"))
    box = client.create(memory_scope="one")
    call_id = box.call("ask_user", questions=FORM, wait=False, on_approval=lambda _: True).call_id
    assert list(client.approval(call_id).questions[0].choices) == ["red", "blue"]
    with pytest.raises(sandboxctl.errors.InvalidInput):
        client.answer(call_id, "green", [], "")
    client.answer(call_id, "red", ["Tue"], "because")
    assert [one["answer"] for one in client.result(call_id).data["answers"]] == ["red", ["Tue"], "because"]

    box.call("save_memory", content="likes tea")
    found = [client.create(memory_scope=scope).call("search_memory", query="tea") for scope in ["one", "two", None]]
    assert [len(result.data["memories"]) for result in found] == [1, 0, 0]
