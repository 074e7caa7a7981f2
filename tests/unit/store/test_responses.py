"""Stored responses and conversations, through OpenAI's SDK."""

import openai
import pytest

from tests.support import sse_events

TOOLS = [{"type": "function", "name": "get_weather", "parameters": {"type": "object"}}]


def user(text):
    return {"role": "user", "content": text}


def result(response):
    return {
        "type": "function_call_output",
        "call_id": response.output[-1].call_id,
        "output": "Fog.",
    }


def create(client, input, stream=False, **fields):
    reply = client.responses.create(model="kimi", input=input, tools=TOOLS, stream=stream, **fields)
    return list(reply)[-1].response if stream else reply


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way", ["previous_response_id", "item_reference", "conversation"])
def test_a_stored_history_gives_the_prompt_of_one_sent_whole(site, way, stream):
    clients = [site.start().openai() for _ in range(2)]
    fields = {"conversation": clients[0].conversations.create().id} if way == "conversation" else {}
    whole, referring, last = [], [], None
    for turn, text in enumerate(["Hello.", "Use a tool.", None, "And 月?", "Goodbye."]):
        client, new = clients[turn % 2], [user(text) if text else result(last)]
        whole, referring = whole + new, referring + new
        create(client, whole, store=False)
        expected = site.model.jobs[-1]
        last = create(client, referring if way == "item_reference" else new, stream, **fields)
        assert site.model.prompt == site.model.text_of(expected)
        assert site.model.jobs[-1].affinity == expected.affinity
        whole += [item.to_dict() for item in last.output]
        referring += [{"type": "item_reference", "id": item.id} for item in last.output]
        if way == "previous_response_id":
            fields = {way: last.id}
    assert all(
        text in site.model.prompt for text in ("Thought 1.", "Answer 1.", "Fog.", "Answer 4.")
    )


def test_a_response_is_retrieved_as_it_was_sent_and_lists_its_input(client):
    first = create(client, "One.", instructions="Be brief.", metadata={"a": "b"})
    second = create(client, [user("Two.")], previous_response_id=first.id, stream=True)
    assert (first.store, second.previous_response_id) == (True, first.id)
    assert [client.responses.retrieve(r.id) for r in (first, second)] == [first, second]
    listed = list(client.responses.input_items.list(second.id, order="asc", limit=1))
    assert [item.content[0].text for item in listed] == ["One.", "Thought 1.", "Answer 1.", "Two."]
    assert create(client, [{"id": listed[0].id}]).usage == create(client, "One.").usage


def test_tokens_are_counted_with_the_stored_history(client):
    fields = {"previous_response_id": create(client, "One.").id}
    count = client.responses.input_tokens.count(model="kimi", input="Two.", tools=TOOLS, **fields)
    assert count.input_tokens == create(client, "Two.", **fields).usage.input_tokens


def test_only_a_response_with_store_on_is_kept(site, server, client):
    unkept = create(client, "One.", store=False)
    client.chat.completions.create(model="kimi", messages=[user("Two.")], store=True)
    server.anthropic().messages.create(model="kimi", messages=[user("Three.")], max_tokens=99)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(unkept.id)
    assert site.is_empty() and unkept.store is False


def test_another_key_cannot_tell_an_id_from_one_that_does_not_exist(server, client):
    response, talk = create(client, "One."), client.conversations.create(items=[user("Two.")])
    item = client.conversations.items.list(talk.id).data[0]
    file = client.files.create(file=("a.txt", b"Three."), purpose="user_data")
    named = [{"role": "user", "content": [{"type": "input_file", "file_id": file.id}]}]
    attempts = [
        *((method, f"/responses/{response.id}", None) for method in ("GET", "DELETE")),
        ("GET", f"/responses/{response.id}/input_items", None),
        ("GET", f"/responses/{response.id}?stream=true", None),
        ("POST", f"/responses/{response.id}/cancel", None),
        ("POST", "/responses", {"input": "x", "previous_response_id": response.id}),
        ("POST", "/responses", {"input": [{"id": response.output[0].id}]}),
        ("POST", "/responses", {"input": [{"id": item.id}]}),
        ("POST", "/responses", {"input": "x", "conversation": talk.id}),
        ("POST", "/responses", {"input": named}),
        *((method, f"/conversations/{talk.id}", {}) for method in ("GET", "POST", "DELETE")),
        *((method, f"/conversations/{talk.id}/items", {}) for method in ("GET", "POST")),
        *(
            (method, f"/conversations/{talk.id}/items/{item.id}", None)
            for method in ("GET", "DELETE")
        ),
        *((method, f"/files/{file.id}", None) for method in ("GET", "DELETE")),
        ("GET", f"/files/{file.id}/content", None),
    ]

    def answers(key):
        replies = (
            server.http.request(m, p, json=b, headers={"x-api-key": key}) for m, p, b in attempts
        )
        return [(reply.status_code, reply.text) for reply in replies]

    theirs = answers("theirs")
    assert {status for status, _ in theirs} == {404}
    assert not server.openai("theirs").files.list().data
    client.responses.delete(response.id)
    client.conversations.delete(talk.id)
    client.files.delete(file.id)
    assert answers("mine") == theirs


def test_a_chain_with_a_missing_link_is_an_error(site, client):
    first = create(client, "One.")
    second = create(client, "Two.", previous_response_id=first.id)
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match=f"{first.id}.*earlier in that chain") as caught:
        create(client, "Three.", previous_response_id=second.id)
    assert caught.value.code == "previous_response_not_found" and len(site.model.jobs) == 2


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"previous_response_id": 5}, 400, "previous_response_id"),
        ({"previous_response_id": "a\0b"}, 404, "no response has"),
        ({"previous_response_id": "a", "conversation": "b"}, 400, "cannot be used with"),
        ({"input": [{"type": "item_reference"}]}, 404, "input[0]"),
        ({"input": [5]}, 400, "input[0]"),
        ({"input": 5}, 400, "input"),
        ({"background": True, "store": False}, 400, "needs `store`"),
    ],
)
def test_a_bad_request_names_its_cause(server, fields, status, cause):
    reply = server.http.post("/responses", json={"input": "x"} | fields)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]


def test_half_a_surrogate_pair_does_not_end_a_chain(site, server, client):
    reply = server.http.post(
        "/responses", content=rb'{"input": "cut \ud83d", "instructions": "\ud83d"}'
    )
    create(client, "Two.", previous_response_id=reply.json()["id"])
    assert "cut \ufffd" in site.model.prompt
    assert len(client.responses.input_items.list(reply.json()["id"]).data) == 1


def test_a_result_must_answer_a_stored_call(client):
    first = create(client, "Use a tool.")
    with pytest.raises(openai.BadRequestError, match="no tool call has"):
        create(client, [result(first) | {"call_id": "other"}], previous_response_id=first.id)


def test_references_cannot_build_a_history_past_the_limit(site):
    client = site.start(limits={"body_bytes": 20_000}).openai()
    item = client.responses.input_items.list(create(client, "word " * 1_000).id).data[0]
    with pytest.raises(openai.BadRequestError, match=r"limits\.body_bytes"):
        create(client, [{"id": item.id}] * 10)


def test_a_conversation_can_be_edited(site, client):
    talk = client.conversations.create(items=[user("One."), user("Two.")], metadata={"a": "b"})
    assert client.conversations.update(talk.id, metadata={"c": "d"}).metadata == {"c": "d"}
    items = client.conversations.items
    (added,) = items.create(talk.id, items=[user("Three.")]).data
    assert items.retrieve(added.id, conversation_id=talk.id) == added
    with pytest.raises(openai.BadRequestError, match=r"items\[1\].role"):
        items.create(talk.id, items=[user("Lost."), {"role": "nobody", "content": ""}])
    items.delete(items.list(talk.id).data[1].id, conversation_id=talk.id)
    answer = create(client, "Four.", conversation=talk.id, store=False)
    listed = list(items.list(talk.id, order="asc", limit=2))
    assert [i.content[0].text for i in listed] == [
        "One.",
        "Three.",
        "Four.",
        "Thought 1.",
        "Answer 1.",
    ]
    assert listed[-1].id == answer.output[-1].id and "Two." not in site.model.prompt
    assert client.conversations.delete(talk.id).deleted and site.is_empty()


def test_a_compacted_history_goes_on_from_its_summary(site, client):
    first = create(client, [{"role": "developer", "content": "Be brief."}, user("One.")])
    compacted = client.responses.compact(model="kimi", previous_response_id=first.id)
    assert "Answer 1." in site.model.prompt
    create(client, [*(item.to_dict() for item in compacted.output), user("Two.")])
    assert all(text in site.model.prompt for text in ("Be brief.", "One.", "Answer 2.", "Two."))
    assert "Answer 1." not in site.model.prompt


def test_with_storing_off_whole_histories_are_served_and_references_are_refused(site):
    server = site.start(store=False)
    first = create(client := server.openai(), "One.")
    assert first.store is False
    for fields in ({"previous_response_id": first.id}, {"background": True}, {"conversation": "c"}):
        with pytest.raises(openai.BadRequestError, match="stores nothing"):
            create(client, "Two.", **fields)
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        create(client, [{"id": first.output[0].id}])
    assert server.http.get("/files").status_code == 404


def test_a_stream_is_not_completed_unless_it_was_stored(site, server):
    site.model.steps = 1
    with server.http.stream("POST", "/responses", json={"input": "x", "stream": True}) as reply:
        with site.engine.begin() as connection:
            connection.exec_driver_sql("DROP TABLE contents")
        site.model.steps = 99
        events = sse_events(reply.read())
    assert [event["type"] for event in events[-3:]] == [
        "response.output_item.done",
        "error",
        "response.failed",
    ]
    assert events[-2]["error"]["code"] == "store_unavailable"
