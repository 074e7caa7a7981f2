"""Length-prefixed frames, for the token connections, the journal and the grammar builders."""

HEADER_BYTES = 4


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(HEADER_BYTES) + payload


def take_frames(buffer: bytearray) -> list[bytearray]:
    """Removes the complete frames from the start of `buffer`, and returns their payloads."""
    payloads, start = list[bytearray](), 0
    while True:
        body = start + HEADER_BYTES
        end = body + int.from_bytes(buffer[start:body])
        if end > len(buffer):
            del buffer[:start]
            return payloads
        payloads.append(buffer[body:end])
        start = end
