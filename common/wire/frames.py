"""pandas' frames, series and indexes as forms. pandas is imported only by a host that receives one."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from .forms import Form

KIND = "pandas"
Convert = Callable[[Any], Any]  # gives what is to be sent for one Python object in a column


def form_of(value: Any, convert: Convert) -> Form | None:
    if not (pandas := sys.modules.get("pandas")):
        return None
    if value is pandas.NA or value is pandas.NaT:
        return Form(KIND, "missing", value is pandas.NA)
    if isinstance(value, pandas.api.extensions.ExtensionDtype):
        return _form_of_dtype(pandas, value, convert)
    if isinstance(value, pandas.DataFrame):
        columns = [form_of(value.iloc[:, place].array, convert) for place in range(value.shape[1])]
        labels = form_of(value.index, convert), form_of(value.columns, convert)
        return Form(KIND, "frame", columns, *labels, convert(value.attrs))
    if isinstance(value, pandas.Series):
        index = form_of(value.index, convert)
        return Form(KIND, "series", form_of(value.array, convert), index, convert(value.name), convert(value.attrs))
    if isinstance(value, pandas.Index):
        return _form_of_index(pandas, value, convert)
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return _form_of_column(pandas, value, convert)
    return None


def _form_of_dtype(pandas: Any, dtype: Any, convert: Convert) -> Form:
    """Returns a dtype's form as that of an empty column, which keeps its categories and its zone."""
    return Form(KIND, "dtype", form_of(pandas.array([], dtype), convert))


def _form_of_index(pandas: Any, index: Any, convert: Convert) -> Form:
    if isinstance(index, pandas.MultiIndex):
        levels = [form_of(level, convert) for level in index.levels]
        return Form(KIND, "levels", levels, list(index.codes), convert(list(index.names)))
    if isinstance(index, pandas.RangeIndex):
        return Form(KIND, "range", index.start, index.stop, index.step, convert(index.name))
    frequency = index.freqstr if isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex) else None
    return Form(KIND, "index", form_of(index.array, convert), convert(index.name), frequency)


def _form_of_column(pandas: Any, column: Any, convert: Convert) -> Form:
    dtype = column.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return Form(KIND, "categories", column.codes, form_of(column.categories, convert), column.ordered)
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return Form(KIND, "zoned", column.tz_convert(None).to_numpy(), str(dtype.tz))
    is_numpys = type(dtype).__module__.startswith("numpy") or type(column).__name__ in (
        "NumpyExtensionArray",
        "PandasArray",
    )
    if is_numpys and not (array := column.to_numpy()).dtype.hasobject:
        return Form(KIND, "array", array)
    return Form(KIND, "items", convert(list(column)), str(dtype))


def from_form(parts: list[Any]) -> Any:
    pandas = importlib.import_module("pandas")
    match parts:
        case "missing", is_na:
            return pandas.NA if is_na else pandas.NaT
        case "frame", columns, index, labels, attributes:
            series = {place: pandas.Series(each, dtype=each.dtype) for place, each in enumerate(columns)}
            frame = pandas.DataFrame(series, index=range(len(index)))
            frame.index, frame.columns, frame.attrs = index, labels, attributes
            return frame
        case "series", column, index, name, attributes:
            series = pandas.Series(column, index, column.dtype, name)
            series.attrs = attributes
            return series
        case "levels", levels, codes, names:
            return pandas.MultiIndex(levels, codes, names=names)
        case "range", start, stop, step, name:
            return pandas.RangeIndex(start, stop, step, name=name)
        case "index", column, name, frequency:
            index = pandas.Index(column, column.dtype, name=name, tupleize_cols=False)
            return index.__class__(index, freq=frequency) if frequency else index
        case "categories", codes, categories, is_ordered:
            return pandas.Categorical.from_codes(codes, categories, is_ordered)
        case "zoned", times, zone:
            return pandas.DatetimeIndex(times).tz_localize("UTC").tz_convert(zone).array
        case "dtype", column:
            return column.dtype
        case "array", array:
            return array
        case "items", items, "object":
            return importlib.import_module("numpy").fromiter(items, object, len(items))
        case "items", items, dtype:
            return pandas.array(items, dtype)
        case _:
            raise KeyError(parts[0])
