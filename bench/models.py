"""The classes of the orders workload as Pydantic models."""

from dataclasses import fields

from pydantic import create_model

from bench.orders import TABLES

MODELS = {cls: create_model(cls.__name__, **{field.name: field.type for field in fields(cls)}) for cls in TABLES}
