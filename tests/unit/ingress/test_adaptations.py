"""What the Ingress adds to the Renderer's adaptations: their header, and a key's `strict_api`."""

import pytest

from tests.unit.ingress.harness import Ingress

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("kinds", [[], ["item_skipped", "part_replaced"]])
async def test_the_response_names_what_was_adapted(stream, kinds):
    ingress = Ingress()
    ingress.stages.adaptations = kinds
    client = await ingress.request({"stream": stream})
    await client.turn.finish()
    assert client.headers.get("x-kimi-adaptations") == (", ".join(kinds) or None)


async def test_a_key_may_be_strict_by_itself(tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("- {name: a, key: a, strict_api: true}\n- {name: b, key: b}")
    monkeypatch.setenv("KIMI_API_KEYS_FILE", str(tmp_path / "keys"))
    ingress = Ingress()
    turns = [(await ingress.request(key=key)).turn for key in "ab"]
    assert [turn.job.context.caller.strict_api for turn in turns] == [True, False]
