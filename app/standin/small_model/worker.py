"""A worker that runs a small Llama-style model on the CPU. It is not Kimi.

All of a step's tokens go through the model as one flat batch. Keys and values live in the blocks
that vLLM's scheduler assigns, so its prefix cache is real.
"""

from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from vllm.sampling_params import SamplingParams
from vllm.v1.outputs import LogprobsTensors

from app.standin.cpu_worker.base import CpuWorker, Masks
from app.standin.cpu_worker.request import Logprobs, RunningRequest, Scheduled
from app.standin.replay.script import allowed_tokens


class SmallModelWorker(CpuWorker):
    cache_tokens = 32_768

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        AttentionInterface.register("blocks", self._attend)
        self._model = AutoModelForCausalLM.from_pretrained(
            self.model_config.model, dtype=torch.float32, attn_implementation="blocks"
        ).eval()
        config = self._model.config
        shape = (
            config.num_hidden_layers,
            2,
            self.cache_tokens,
            config.num_key_value_heads,
            config.head_dim,
        )
        self._cache = torch.empty(shape)  # pages are touched only as blocks are used
        self._spans: list[tuple[torch.Tensor, int]] = []  # each request's slots and new tokens
        self._logits: dict[str, torch.Tensor] = {}
        self._prompt_scores: dict[str, list[LogprobsTensors]] = {}  # one for each chunk

    @torch.inference_mode()
    def forward(self, batch: list[Scheduled]) -> None:
        size = self.cache_config.block_size
        ids: list[int] = []
        positions: list[int] = []
        self._spans = []
        for scheduled in batch:
            request, count = scheduled.request, scheduled.tokens
            end = request.computed + count
            ids += request.tokens[request.computed : end]
            positions += range(request.computed, end)
            slots = torch.tensor(request.blocks)[:, None] * size + torch.arange(size)
            self._spans.append((slots.flatten()[:end], count))
        hidden = self._model.model(
            torch.tensor([ids]), position_ids=torch.tensor([positions]), use_cache=False
        ).last_hidden_state[0]
        chunks = hidden.split([scheduled.tokens for scheduled in batch])
        logits = self._model.lm_head(torch.stack([chunk[-1] for chunk in chunks]))
        self._logits = {}
        for scheduled, chunk, row in zip(batch, chunks, logits, strict=True):
            request = scheduled.request
            self._logits[request.id] = row
            is_prefill = len(request.tokens) == request.prompt_length
            if is_prefill and (top := request.parameters.prompt_logprobs) is not None:
                self._score_prompt(request, chunk, top)

    def _score_prompt(self, request: RunningRequest, hidden: torch.Tensor, top: int) -> None:
        following = request.tokens[request.computed + 1 :][: len(hidden)]
        targets = torch.tensor(following.tolist(), dtype=torch.long)[:, None]
        logprobs = self._model.lm_head(hidden[: len(targets)]).log_softmax(-1)
        ids = torch.cat([targets, logprobs.topk(top).indices], dim=1)
        values = logprobs.gather(1, ids)
        ranks = (logprobs >= values[:, :1]).sum(1)
        chunks = self._prompt_scores.setdefault(request.id, [])
        chunks.append(LogprobsTensors(ids.int(), values, ranks.int()))

    def prompt_logprobs(self, request: RunningRequest, top: int) -> LogprobsTensors:
        chunks = self._prompt_scores.pop(request.id)
        return LogprobsTensors(*(torch.cat([chunk[i] for chunk in chunks]) for i in range(3)))

    def forget(self, request_id: str) -> None:
        super().forget(request_id)
        self._prompt_scores.pop(request_id, None)

    def _attend(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        keys, values = self._cache[layer.layer_idx]
        new = torch.cat([slots[-count:] for slots, count in self._spans])
        keys[new], values[new] = key[0].transpose(0, 1), value[0].transpose(0, 1)
        queries = query.split([count for _, count in self._spans], dim=2)
        outputs = [
            torch.nn.functional.scaled_dot_product_attention(
                own_queries,
                keys[slots].transpose(0, 1)[None],
                values[slots].transpose(0, 1)[None],
                attn_mask=torch.ones(count, len(slots), dtype=torch.bool).tril(len(slots) - count),
                scale=options["scaling"],
                enable_gqa=True,
            )
            for own_queries, (slots, count) in zip(queries, self._spans, strict=True)
        ]
        return torch.cat(outputs, dim=2).transpose(1, 2), None

    @torch.inference_mode()
    def sample(self, scheduled: Scheduled, masks: Masks | None) -> list[Logprobs]:
        request = scheduled.request
        parameters, raw = request.parameters, self._logits[request.id]
        logits = _penalised(raw, request)
        if masks is not None:
            logits[~torch.from_numpy(allowed_tokens(masks[0])[: len(logits)])] = -torch.inf
        if len(request.tokens) - request.prompt_length < parameters.min_tokens:
            going_on = logits.clone()
            going_on[list(parameters.all_stop_token_ids)] = -torch.inf
            logits = going_on if going_on.isfinite().any() else logits  # a grammar may force a stop
        token = _sample(logits, parameters, len(request.tokens))
        request.tokens.append(token)
        if parameters.logprobs is None:
            return []
        logprobs = raw.log_softmax(0)
        ranked = [token, *logprobs.topk(parameters.logprobs).indices.tolist()]
        return [[(other, float(logprobs[other])) for other in ranked]]


def _penalised(raw: torch.Tensor, request: RunningRequest) -> torch.Tensor:
    parameters, logits = request.parameters, raw.clone()
    for token, bias in (parameters.logit_bias or {}).items():
        logits[token] += bias
    if (penalty := parameters.repetition_penalty) != 1:
        seen = torch.tensor(request.tokens.tolist()).unique()
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    output = torch.tensor(request.tokens[request.prompt_length :].tolist(), dtype=torch.long)
    counts = output.bincount(minlength=len(logits))
    return (
        logits - parameters.frequency_penalty * counts - parameters.presence_penalty * (counts > 0)
    )


def _sample(logits: torch.Tensor, parameters: SamplingParams, position: int) -> int:
    if parameters.temperature == 0:
        return int(logits.argmax())
    weights, order = (logits / parameters.temperature).softmax(0).sort(descending=True)
    if parameters.top_k > 0:
        weights[parameters.top_k :] = 0
    weights[weights < parameters.min_p * weights[0]] = 0
    weights[weights.cumsum(0) - weights > parameters.top_p * weights.sum()] = 0
    generator = None
    if parameters.seed is not None:
        generator = torch.Generator().manual_seed(hash((parameters.seed, position)) % 2**63)
    return int(order[torch.multinomial(weights, 1, generator=generator)])
