"""The sections under `transport` that set a controller's constants. They are made from what it declares."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PlainValidator, create_model

from fabriclab.model.settings import GivenConstant
from fabriclab.orchestrator.files.validation import Model
from fabriclab.transport.congestion.choice import constants_of, controller_names
from fabriclab.transport.congestion.constants import Constant, Number


def _optional(description: str) -> Any:
    return Field(default_factory=lambda: None, description=description)


def _key(constant: Constant) -> tuple[Any, Any]:
    written = float | str if isinstance(constant, Number) else str
    check = PlainValidator(constant.parse, json_schema_input_type=written)
    return Annotated[Any, check], _optional(constant.help)


def _section(controller: str) -> tuple[Any, Any]:
    keys: dict[str, Any] = {name: _key(constant) for name, constant in constants_of(controller).items()}
    model = create_model(f"{controller.title()}Keys", __base__=Model, **keys)
    return model, _optional(f"The constants of {controller}.")


def tunable_controllers() -> list[str]:
    return list(filter(constants_of, controller_names()))


if TYPE_CHECKING:
    ControllerSections = Model
else:
    ControllerSections = create_model(
        "ControllerSections",
        __base__=Model,
        **{controller: _section(controller) for controller in tunable_controllers()},
    )


def given_constants(transport: Model) -> Iterator[GivenConstant]:
    sections = transport.given()
    for controller in tunable_controllers():
        if controller in sections:
            for name, amount in sections[controller].given().items():
                yield GivenConstant(controller, name, amount)
