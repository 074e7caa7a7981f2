"""The settings that point each coding agent at a server.

No settings hold the API key. They name the variable that does, so they can be shared or committed.
"""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass

KEY_VARIABLE = "KIMI_API_KEY"
PROVIDER = "kimi-serve"
MAX_OUTPUT_TOKENS = 32_000  # what Claude Code and opencode ask for by default
# Each agent must outlast a model load of half an hour, while it is refused every 20 to 30 s.
RETRIES = 100  # the most that Codex takes
HOLD_S = 360  # opencode retries only five times, so it asks the server to hold each retry


@dataclass(frozen=True)
class Target:
    """What an agent must know about a server."""

    url: str
    model: str
    context_length: int
    reads_images: bool
    thinks: bool
    needs_key: bool

    @property
    def output_tokens(self) -> int:
        """Agents keep this much of the context free, so a short context gets a smaller share."""
        return min(MAX_OUTPUT_TOKENS, self.context_length // 4)


@dataclass(frozen=True)
class Agent:
    settings: Callable[[Target], str]
    usage: str


def _claude_code(target: Target) -> str:
    # Subagents and background requests ask for a model by tier.
    tiers = ("OPUS", "SONNET", "HAIKU")
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_MODEL": target.model,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": target.model for tier in tiers},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_length),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output_tokens),
        "CLAUDE_CODE_RETRY_WATCHDOG": "1",  # without it, no setting gives more than 15 retries
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": "1800000",  # or it leaves after ten minutes of pings
    }
    # A key for Anthropic's own service must not be sent to this server.
    return "unset ANTHROPIC_API_KEY\n" + _exports(variables, "ANTHROPIC_AUTH_TOKEN", target)


def _kimi_code(target: Target) -> str:
    capabilities = {"tool_use": True, "image_in": target.reads_images, "thinking": target.thinks}
    variables = {
        "KIMI_MODEL_BASE_URL": f"{target.url}/v1",
        "KIMI_MODEL_NAME": target.model,
        "KIMI_MODEL_MAX_CONTEXT_SIZE": str(target.context_length),
        "KIMI_MODEL_CAPABILITIES": ",".join(name for name, has in capabilities.items() if has),
        "KIMI_LOOP_MAX_ATTEMPTS_PER_STEP": str(RETRIES),
    }
    return _exports(variables, "KIMI_MODEL_API_KEY", target)


def _exports(variables: dict[str, str], key_name: str, target: Target) -> str:
    """Both agents insist on a key, even for a server that has none."""
    key = f'"${{{KEY_VARIABLE}:?}}"' if target.needs_key else "none"
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join([f"export {key_name}={key}", *lines])


def _codex(target: Target) -> str:
    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)  # also a TOML string

    lines = [
        f"model = {quoted(target.model)}",
        f'model_provider = "{PROVIDER}"',
        f"model_context_window = {target.context_length}",
        "",
        f"[model_providers.{PROVIDER}]",
        f'name = "{PROVIDER}"',
        f"base_url = {quoted(target.url + '/v1')}",
        'wire_api = "responses"',
        "request_max_retries = 0",  # these retries are silent, and the others show their cause
        f"stream_max_retries = {RETRIES}",
    ]
    if target.needs_key:
        lines.append(f'env_key = "{KEY_VARIABLE}"')
    return "\n".join(lines)


def _opencode(target: Target) -> str:
    model = {
        "tool_call": True,
        "reasoning": target.thinks,
        "attachment": target.reads_images,
        "modalities": {
            "input": ["text", "image"] if target.reads_images else ["text"],
            "output": ["text"],
        },
        "limit": {"context": target.context_length, "output": target.output_tokens},
    }
    if target.thinks:
        # Without it K2.6 drops its reasoning at each user message, and with it the cached prefix.
        model["options"] = {"thinking": {"type": "enabled", "keep": "all"}}
    options = {
        "baseURL": f"{target.url}/v1",
        "headers": {"Prefer": f"wait={HOLD_S}"},
        "headerTimeout": 2 * HOLD_S * 1000,
    }
    if target.needs_key:
        options["apiKey"] = f"{{env:{KEY_VARIABLE}}}"
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": PROVIDER,
        "options": options,
        "models": {target.model: model},
    }
    name = f"{PROVIDER}/{target.model}"
    config = {"model": name, "small_model": name, "provider": {PROVIDER: provider}}
    return json.dumps(config, indent=2)


AGENTS = {
    "claude-code": Agent(_claude_code, "Evaluate these lines in your shell, then run `claude`."),
    "codex": Agent(
        _codex, "Save this as ~/.codex/kimi.config.toml, then run `codex --profile kimi`."
    ),
    "opencode": Agent(_opencode, "Save this as opencode.json in a project, then run `opencode`."),
    "kimi-code": Agent(_kimi_code, "Evaluate these lines in your shell, then run `kimi`."),
}
