"""A program that prints the text of the PDF on its standard input, as lines of JSON.

The first line is the number of pages, and each further line is a page. It runs as a process of
its own because pypdf holds the GIL, and a hostile file can take any amount of time and memory.
"""

import io
import json
import resource
import sys

MAX_MEMORY_BYTES = 512 << 20


def print_pages(data: bytes, max_pages: int, max_chars: int) -> None:
    import pypdf  # after the memory limit is set, and never in the Renderer's own process

    pages = pypdf.PdfReader(io.BytesIO(data)).pages
    print(len(pages), flush=True)
    for page in pages[:max_pages]:
        try:
            text = page.extract_text()[:max_chars]
        except Exception:  # pypdf raises many types, and one bad page need not cost the others
            text = ""
        print(json.dumps(text.encode(errors="replace").decode()), flush=True)
        max_chars -= len(text)
        if max_chars <= 0:
            return


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    print_pages(sys.stdin.buffer.read(), int(sys.argv[1]), int(sys.argv[2]))
