"""PDFs and text files."""

import re

import PIL.Image
import pytest

from app.protocol.errors import ApiError
from app.util.pixels import decode_image
from tests.agent_requests import CONVERSATION_APIS, exchange, file_part, pdf, request_in, user
from tests.support import Pipeline, pipeline
from tests.unit.renderer.files import drawn_pdf, saved

SCAN = saved(PIL.Image.new("RGB", (200, 300), "blue"), "PDF")
FORM = drawn_pdf("", "/Subtype/Widget/FT/Tx/T(Berth)/V(North 12)")


def attached(data, media_type="application/pdf"):
    return {"messages": [user([file_part("chat", data, media_type)])]}


def as_result(data):
    return {"messages": exchange("chat", "a", [file_part("chat", data)])}


@pytest.mark.parametrize("api", CONVERSATION_APIS)
def test_a_pdf_of_text_gives_its_text(api):
    request = request_in(api, user([file_part(api, pdf("Revenue rose.", "Costs fell."))]))
    expected = "[The file report, as text]\n[Page 1]\nRevenue rose.\n[Page 2]\nCosts fell.\n<"
    assert expected in pipeline("k3").text(request, api)
    assert pipeline("k3").job(request, api).adaptations == ["document_as_text"]


@pytest.mark.parametrize(
    ("data", "pictures"),
    [
        (drawn_pdf("1 g 0 0 300 300 re f 20 265 m 90 265 l S"), 0),
        (drawn_pdf("", "/Subtype/Link"), 0),
        (drawn_pdf("20 20 30 90 re f"), 1),
        (drawn_pdf("", "/Subtype/Ink"), 1),
        (FORM, 1),
        (SCAN, 1),
    ],
    ids=["a rule on a background", "link", "chart", "signature", "form", "scan"],
)
def test_a_page_with_more_than_text_is_also_shown(data, pictures):
    assert len(pipeline("k2.6").prompt(attached(data)).pictures) == pictures


def test_text_past_the_pages_edge_is_kept():
    assert "word " * 99 + "end" in pipeline("k2").text(attached(pdf("word " * 99 + "end")))


def test_a_scan_is_shown_as_it_looks():
    image = decode_image(pipeline("k3").prompt(attached(SCAN)).pictures[0].data)
    assert image.height == 1_288 and image.getpixel((99, 99)) == pytest.approx((0, 0, 255), abs=4)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (FORM, r"Harbour\n\[Form field Berth: North 12\]"),
        (drawn_pdf("", "/Subtype/Text/Contents(Too low)"), r"\[Comment: Too low\]"),
        (drawn_pdf("20 20 30 90 re f"), r"Harbour\n\[What this page shows .* was left out"),
        (pdf("One", ""), r"\[Page 2\]\s+\[This page, without text, was left out"),
    ],
    ids=["form", "comment", "chart", "no text"],
)
def test_a_model_without_vision_reads_what_it_can_and_is_told_the_rest(data, expected):
    assert re.search(expected, pipeline("k2").text(attached(data)))
    assert "media_reduced" in pipeline("k2").job(attached(data)).adaptations


@pytest.mark.parametrize(
    ("data", "limits", "kept", "cause"),
    [
        (pdf("one", "two", "three"), {"document_pages": 2}, "two\n", "limits.document_pages"),
        (pdf("abcdefgh"), {"document_chars": 3}, "abc\n", "limits.document_chars"),
        (b"abcdefgh", {"document_chars": 3}, "abc\n", "limits.document_chars"),
        (pdf("secret", password="p"), {}, "", "needs a password"),
        (SCAN, {}, "", "no text layer"),
        (b"%PDF-1.4\n%%EOF\n", {}, "", "damaged"),
        ("café".encode("cp1252"), {}, "", "declared charset"),
        (b"PK\x03\x04\0\0", {}, "", "not an image"),
    ],
    ids=["pages", "characters", "long text", "password", "scan", "damaged", "charset", "zip"],
)
def test_a_loss_is_refused_when_new_and_noted_in_a_result(data, limits, kept, cause):
    kimi = Pipeline("k2", limits=limits)
    with pytest.raises(ApiError, match=rf"messages\[0\].content\[0\]: .*{cause}"):
        kimi.job(attached(data))
    assert re.search(rf"{kept}\[.* was left out: .*{cause}", kimi.text(as_result(data)))


@pytest.mark.parametrize(
    ("encoding", "media_type"),
    [
        ("utf-8", "application/pdf"),
        ("utf-8-sig", "text/csv; charset=utf-8"),
        ("utf-16", "text/plain"),
        ("utf-16-le", "text/plain"),
        ("cp1252", "text/csv;charset=windows-1252"),
    ],
)
def test_a_text_file_is_decoded(encoding, media_type):
    request = attached('é = "%PDF-1.4"\r\n1,2'.encode(encoding), media_type)
    assert 'as text]\né = "%PDF-1.4"\n1,2\n' in pipeline("k2").text(request)
