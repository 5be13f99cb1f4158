"""Gives each key of a JSON Schema the docstring that stands below the key in its model.

pydantic can do that too, but as each model is defined. It then searches all loaded modules for the source,
which slows the start of every run for the sake of `fabriclab schema` alone.
"""

from __future__ import annotations

import ast
import inspect
import itertools

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema


class SchemaWithDescriptions(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section = super().model_schema(schema)
        for key, described in section["properties"].items():
            if docstring := _docstring_of(key, schema["cls"]):
                described["description"] = docstring
        return section


def _docstring_of(key: str, model: type) -> str | None:
    owner = next(each for each in model.__mro__ if key in inspect.get_annotations(each))
    for node in ast.parse(inspect.getsource(inspect.getmodule(owner) or owner)).body:
        if isinstance(node, ast.ClassDef) and node.name == owner.__name__:
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))) if name == key:
                        return inspect.cleandoc(text)
    return None
