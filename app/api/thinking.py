"""The switches for thinking. Clients send each server's to every API, so every API reads all."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from app.api.body import CAPPED, WHOLE, RequestModel
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import Thinking
from app.protocol.errors import invalid

Budget = Annotated[int, Field(ge=-1), WHOLE, CAPPED]  # -1 is no limit


def _as_object(value: object) -> object:
    """Some clients give only a boolean, or an effort."""
    if isinstance(value, bool):
        return {"enabled": value}
    return {"effort": value} if isinstance(value, str) else value


class ThinkingObject(RequestModel):
    """Moonshot's and Anthropic's `thinking`, and OpenAI's and OpenRouter's `reasoning`."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    keep: str | None = None
    context: str | None = None
    budget_tokens: Budget | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None
    summary: str | None = None
    generate_summary: str | None = None

    @property
    def switch(self) -> bool | None:
        return {"enabled": True, "disabled": False}.get(self.type or "", self.enabled)


class TemplateSwitches(RequestModel, extra="allow"):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    thinking_effort: str | None = None
    reasoning_effort: str | None = None


_NO_OBJECT, _NO_SWITCHES = ThinkingObject(), TemplateSwitches()
_Object = Annotated[ThinkingObject | None, BeforeValidator(_as_object)]


class ThinkingFields(RequestModel):
    thinking: _Object = None
    reasoning: _Object = None
    think: _Object = None  # Ollama's
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateSwitches | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    include_reasoning: bool | None = None

    @property
    def hides_reasoning(self) -> bool:
        return self.include_reasoning is False or bool(self.reasoning and self.reasoning.exclude)

    def asked_thinking(self, adaptations: Adaptations) -> Thinking:
        own, other = self.thinking or _NO_OBJECT, self.reasoning or self.think or _NO_OBJECT
        template = self.chat_template_kwargs or _NO_SWITCHES
        for key in template.model_extra or ():
            problem = "Kimi's template has no such switch"
            refusal = invalid(f"chat_template_kwargs.{key[:64]}", problem)
            adaptations.instead_of(refusal, Adaptation.FIELD_IGNORED)
        stated = {  # in order of precedence
            "thinking.type": own.switch,
            "thinking.effort": _is_on(own.effort),
            "chat_template_kwargs.thinking": template.thinking,
            "chat_template_kwargs.enable_thinking": template.enable_thinking,
            "chat_template_kwargs.reasoning_effort": _is_on(template.reasoning_effort),
            "enable_thinking": self.enable_thinking,
            "reasoning.enabled": other.switch,
            "reasoning_effort": _is_on(self.reasoning_effort),
            "reasoning.effort": _is_on(other.effort),
        }
        where = next((field for field in stated if stated[field] is not None), "thinking")
        keep = template.preserve_thinking
        if own.keep is not None and stated.get(where) is not False:
            keep = keep or own.keep == "all"
        effort = own.effort or template.thinking_effort or template.reasoning_effort
        effort = effort or self.reasoning_effort or other.effort
        budgets = self.thinking_token_budget, own.budget_tokens, other.max_tokens
        budget = next((b for b in budgets if b is not None), self.thinking_budget)
        return Thinking(
            stated.get(where),
            keep={"all_turns": True, "current_turn": False}.get(other.context or "", keep),
            effort=None if effort == "none" else effort,
            budget=None if budget == -1 else budget,
            where=where,
        )


def _is_on(effort: str | None) -> bool | None:
    return effort != "none" if effort else None
