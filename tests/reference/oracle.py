"""What transformers makes of the same checkpoint. It has no cache, no batch and no drafts."""

import numpy as np
import torch
import transformers

from app.engine.grammar.backend import GrammarBackend
from app.engine.grammar.matcher import start_matcher
from app.standin.tiny.checkpoint import checkpoint_for
from app.util.pixels import decode_image

TOLERANCE = 1e-3
TIE = 1e-4  # between two tokens this close, rounding decides which is the greedy one
_PROCESSOR = transformers.Kimi_K25ImageProcessor()


class WrongAnswer(AssertionError):
    pass


class _Grammar:
    """The Engine's matcher, but taken one token at a time, with no batch and no looking ahead."""

    def __init__(self, matcher):
        self._matcher = matcher

    def logprobs(self, logits):
        if self._matcher:
            bits = np.unpackbits(np.frombuffer(self._matcher.mask(), np.uint8), bitorder="little")
            logits = logits.masked_fill(torch.from_numpy(bits == 0), -torch.inf)
        return logits.log_softmax(-1)

    def advance(self, token):
        assert not self._matcher or self._matcher.accept_tokens("", [token])


class Oracle:
    def __init__(self, pipeline):
        self.vocabulary = vocabulary = pipeline.vocabulary
        stop_ids = vocabulary.stop_ids(pipeline.family.format)
        self._model, report = transformers.Kimi_K25ForConditionalGeneration.from_pretrained(
            checkpoint_for(vocabulary), output_loading_info=True
        )
        assert not any(report.values()), report  # a tensor that it did not find would be random
        self._backend = GrammarBackend(vocabulary, stop_ids, len(vocabulary.pieces))
        self.pipeline, self._stop_ids = pipeline, stop_ids
        self.largest_gap, self.checked_tokens = 0.0, 0

    def check(self, generation, reply):
        """Each logprob of a reply, given the reply's own tokens before it. Under a grammar they
        are normalized over the allowed tokens, so they also show which mask was applied."""
        if not reply.tokens:
            return
        before, grammar = generation.choices[0].generated, self._grammar(generation)
        for token in before:
            grammar.advance(token)
        table = self.logits(generation, before + reply.tokens[:-1], rows=len(reply.tokens))
        rows = zip(reply.tokens, reply.logprobs, table, strict=True)
        for position, (token, ([sampled, *top], [value, *values]), logits) in enumerate(rows):
            expected = grammar.logprobs(logits)
            assert sampled == token and len(top) == generation.sampling.logprobs
            where = f"token {position} of {reply.tokens}"
            self.compare([value, *values], expected[[token, *top]], where)
            self.compare(values, expected.topk(len(top)).values, where)
            floor = expected.max() - TIE if generation.sampling.temperature == 0 else -1e30
            if expected[token] < floor:
                raise WrongAnswer(f"{where} should be {int(expected.argmax())}")
            grammar.advance(token)
            self.checked_tokens += 1

    def compare(self, values, expected, where):
        ours, theirs = (torch.as_tensor(v).clamp(min=-9999) for v in (values, expected))
        assert ours.shape == theirs.shape
        gap = float((ours - theirs).abs().max())
        if not gap < TOLERANCE:
            raise WrongAnswer(f"{where}: logprobs are off by {gap:.2g}: {ours}, not {theirs}")
        self.largest_gap = max(self.largest_gap, gap)

    def greedy(self, generation, last_token):
        """The reply's tokens, each with the logprobs from which it was chosen."""
        tokens, rows, grammar = [], [], self._grammar(generation)
        ends = {last_token, *self._stop_ids}
        while len(tokens) < generation.sampling.max_tokens and ends.isdisjoint(tokens):
            rows.append(grammar.logprobs(self.logits(generation, tokens, rows=1)[0]))
            tokens.append(int(rows[-1].argmax()))
            grammar.advance(tokens[-1])
        return list(zip(tokens, rows, strict=True))

    def _grammar(self, generation):
        spec = generation.grammar
        return _Grammar(spec and start_matcher(self._backend, spec).result())

    @torch.no_grad()
    def logits(self, generation, tokens, rows):
        prompt, pixels = np.frombuffer(generation.prompt, np.int32), {}
        if generation.images:
            # transformers takes a video's chunk as an image whose grid has several frames.
            each = [
                _PROCESSOR(decode_image(data), return_tensors="pt") for data in generation.images
            ]
            grids = [[len(one.image_grid_thw), *one.image_grid_thw[0, 1:]] for one in each]
            pixels["image_grid_thw"] = torch.tensor(grids)
            pixels["pixel_values"] = torch.cat([one.pixel_values for one in each])
            repeats = np.ones(len(prompt), int)
            is_pad = prompt == self.vocabulary.control["<|media_pad|>"]
            repeats[is_pad] = pixels["image_grid_thw"][:, 1:].prod(-1) // 4
            prompt = prompt.repeat(repeats)
        ids = torch.tensor([prompt.tolist() + tokens])
        return self._model(input_ids=ids, logits_to_keep=rows, use_cache=False, **pixels).logits[0]
