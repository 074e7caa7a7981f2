"""The fields that ask for an answer in JSON. Every API reads all of them."""

from typing import Literal

from pydantic import Field

from app.api import body
from app.api.body import RequestModel
from app.api.json_values import count_values
from app.api.schemas import with_standard_types
from app.protocol.adaptations import Adaptation, Adaptations
from app.protocol.conversation import AnswerFormat, Json
from app.protocol.errors import invalid

_SCHEMA_KEYWORDS = {"type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum"}


class NamedSchema(RequestModel):
    name: str | None = None
    description: str | None = None
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class Format(NamedSchema):
    """Chat wraps the schema in `json_schema`. The other APIs and llama.cpp do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None

    def answer(self, where: str, adaptations: Adaptations) -> AnswerFormat | None:
        if self.type == "text":
            return None
        named: NamedSchema = self
        is_chats, wrapped = where == "response_format", self.json_schema
        path = f"{where}.json_schema" if is_chats or wrapped else where
        if wrapped is not None:
            is_bare = "schema" not in wrapped and wrapped.keys() & _SCHEMA_KEYWORDS
            named = body.validate(NamedSchema, {"schema": wrapped} if is_bare else wrapped, path)
        if named.definition is None:
            if self.type == "json_object":
                return AnswerFormat(where=where)
            field = path if is_chats and wrapped is None else f"{path}.schema"
            raise invalid(field, "Field required")
        if is_chats and not (wrapped and named.name):
            refusal = invalid(f"{path}.name", "Field required")
            adaptations.instead_of(refusal, Adaptation.SHAPE_CONVERTED)
        schema = with_standard_types(named.definition, adaptations)
        if named.description and not adaptations.strict:  # only the schema is shown to the model
            texts = dict.fromkeys(
                filter(None, [named.description, str(schema.get("description", ""))])
            )
            schema = schema | {"description": "\n".join(texts)}
        is_anthropics = where.startswith("output_")  # which has no `strict`, and always is
        return AnswerFormat(schema, is_anthropics or named.strict, where)


class FormatHolder(RequestModel):
    format: Format | None = None
    effort: str | None = None  # in Anthropic's `output_config`
    verbosity: str | None = None  # in OpenAI's `text`


class AnswerFields(RequestModel):
    response_format: Format | None = None
    text: FormatHolder | None = None
    output_config: FormatHolder | None = None
    output_format: Format | None = None
    structured_outputs: Json | None = None  # vLLM's
    guided_json: Json | str | None = None
    json_schema: Json | None = None  # llama.cpp's

    def answer_format(self, adaptations: Adaptations) -> AnswerFormat | None:
        if self.text and self.text.verbosity not in (None, "medium"):
            adaptations.record(Adaptation.FIELD_IGNORED)
        formats = {
            "response_format": self.response_format,
            "text.format": self.text.format if self.text else None,
            "output_config.format": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        answers = [format.answer(where, adaptations) for where, format in formats.items() if format]
        structured = self.structured_outputs or {}
        for key in structured.keys() - {"json", "json_object"}:
            if structured[key]:
                raise body.unsupported(f"structured_outputs.{key[:64]}")
        schemas = {
            "structured_outputs.json": structured.get("json"),
            "guided_json": self.guided_json,
            "json_schema": self.json_schema,
        }
        answers += [_bare(schema, where) for where, schema in schemas.items() if schema is not None]
        if structured.get("json_object"):
            answers.append(AnswerFormat(where="structured_outputs"))
        return max(filter(None, answers), key=lambda a: a.schema is not None, default=None)


def _bare(schema: object, where: str) -> AnswerFormat:
    if isinstance(schema, str):
        count_values(text := schema.encode())
        schema = body.parse_json(text)
    return AnswerFormat(body.validate(Json, schema, where), True, where)
