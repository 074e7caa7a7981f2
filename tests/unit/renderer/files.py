"""Images, videos and PDFs to attach."""

import base64
import io

import av
import PIL.ExifTags
import PIL.Image


def saved(image, format, **options):
    data = io.BytesIO()
    image.save(data, format, **options)
    return data.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def url_part(url, kind="image_url"):
    return {"type": kind, kind: {"url": url}}


def sideways_photo(width, height):
    """As a phone stores a portrait: its left half, which is white, is the top."""
    image, exif = PIL.Image.new("RGB", (width, height), "black"), PIL.Image.Exif()
    image.paste("white", (0, 0, width // 2, height))
    exif[PIL.ExifTags.Base.Orientation] = 6
    return url_part(data_url(saved(image, "JPEG", exif=exif), "image/jpeg"))


def clip(seconds, size=(112, 56), format="mp4", codec="mpeg4", rate=10, sound=False):
    """Its grey level is 40 times the number of whole seconds that have passed."""
    data = io.BytesIO()
    with av.open(data, "w", format=format) as file:
        stream = file.add_stream(codec, rate=rate, width=size[0], height=size[1])
        audio = file.add_stream("aac", rate=8_000, layout="mono") if sound else None
        for number in range(seconds * rate):
            image = PIL.Image.new("RGB", size, (40 * (number // rate) % 256,) * 3)
            file.mux(stream.encode(av.VideoFrame.from_image(image)))
        file.mux(stream.encode())
        if audio:
            silence = av.AudioFrame("fltp", "mono", 1_024)
            silence.sample_rate = 8_000
            silence.planes[0].update(bytes(silence.planes[0].buffer_size))
            file.mux(audio.encode(silence) + audio.encode())
    return data.getvalue()


def drawn_pdf(drawing, annotation=""):
    """One page with a line of text, these drawing operators, and perhaps an annotation."""
    content = f"BT /F 12 Tf 20 270 Td (Harbour) Tj ET {drawing}"
    font = "/Font<</F<</Subtype/Type1/BaseFont/Helvetica>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[5 0 R]>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 300]/Contents 4 0 R/Resources<<{font}>>"
        + ("/Annots[5 0 R]>>" if annotation else ">>"),
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
        f"<</Type/Annot/Rect[20 20 200 40]{annotation}>>",
    ]
    body = "".join(f"{n} 0 obj\n{text}\nendobj\n" for n, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF\n".encode()
