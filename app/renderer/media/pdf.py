"""A PDF as a person sees it: each page's text and form values, and its picture if it has more."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from app.renderer.media.content import Content, Unreadable, Vision, past_limit
from app.renderer.media.images import picture_of

_PAGE_PIXELS = 1_288  # the longer side. A letter page then takes 1,656 tokens
_EVERYWHERE = (-1e9, -1e9, 1e9, 1e9)  # a long line may run past the page's edge
_RULE_POINTS = 3  # a thinner drawing is an underline or a rule
_UNSEEN_ANNOTATIONS = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP)


def read_pdf(data: bytes, vision: Vision) -> Content:
    try:
        document = pdfium.PdfDocument(data)
        document.init_forms()
    except pdfium.PdfiumError:
        raise Unreadable("the PDF is damaged, or needs a password") from None
    limits, content = vision.limits, Content(is_document=True)
    room, has_content = limits.document_chars, False
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        content.leave_out("Its dynamic form", "XFA is not read")
    for number in range(1, len(document) + 1):
        if number > limits.document_pages:
            content.cut = past_limit("document_pages", limits)
            break
        content.parts.append(f"[Page {number}]\n")
        try:
            page = document[number - 1]
            annotations = _annotations(document, page)
            text = (
                page.get_textpage()
                .get_text_bounded(*_EVERYWHERE, errors="replace")
                .replace("\r\n", "\n")
            )
            is_visual = annotations is not None or not text.strip() or _has_figure(page)
            text = "\n".join([text, *(annotations or ())]).strip()
            content.parts.append(text[:room] + "\n")
            if is_visual:
                _show(page, bool(text), content, vision)
        except pdfium.PdfiumError:
            content.leave_out("This page", "it is damaged")
            continue
        has_content, room = has_content or bool(text), room - len(text)
        if room < 0:
            content.cut = past_limit("document_chars", limits)
            break
    if not (has_content or content.pictures):
        raise Unreadable("the PDF has no text layer, and this model cannot be shown its pages")
    return content


def _show(page: pdfium.PdfPage, has_text: bool, content: Content, vision: Vision) -> None:
    subject = "What this page shows besides its text" if has_text else "This page, without text,"
    if not vision.image_patches:
        content.leave_out(subject, "this model takes no images")
    elif len(content.pictures) >= vision.limits.images:
        content.leave_out(subject, past_limit("images", vision.limits))
    else:
        image = page.render(scale=_PAGE_PIXELS / max(page.get_size())).to_pil()
        content.parts.append(picture_of(image, vision, is_photo=True))


def _has_figure(page: pdfium.PdfPage) -> bool:
    """Whether it has a scan, a photo or a drawing. A few rules or a plain background are none."""
    width, height = page.get_size()
    rules = 0
    for item in page.get_objects():
        if item.type in (raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_SHADING):
            return True
        if item.type == raw.FPDF_PAGEOBJ_PATH:
            left, bottom, right, top = item.get_bounds()
            is_box = raw.FPDFPath_CountSegments(item) <= 5
            if is_box and (right - left) * (top - bottom) > 0.9 * width * height:
                continue
            rules += 1
            if min(right - left, top - bottom) > _RULE_POINTS or rules > 5:
                return True
    return False


def _annotations(document: pdfium.PdfDocument, page: pdfium.PdfPage) -> list[str] | None:
    """A line for each form field and comment. None if the page has no annotation to see."""
    lines, found = [], False
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        found = found or kind not in _UNSEEN_ANNOTATIONS
        entry = partial(_string, raw.FPDFAnnot_GetStringValue, annotation)
        if kind == raw.FPDF_ANNOT_WIDGET:
            form = document.formenv
            name = form and _string(raw.FPDFAnnot_GetFormFieldName, form, annotation)
            value = form and _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation)
            lines.append(f"[Form field {name or entry(b'T')}: {value or entry(b'V')}]")
        elif kind not in _UNSEEN_ANNOTATIONS and (comment := entry(b"Contents")):
            lines.append(f"[Comment: {comment}]")
        raw.FPDFPage_CloseAnnot(annotation)
    return list(dict.fromkeys(lines)) if found else None  # a radio group's buttons repeat


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", errors="replace")
