"""Data sources, which a config records. No provider is imported, and no list is read."""

import pickle
from typing import Any

from nerv_jax.toolkits.paddle.script.draft import CURRENT, Table, check_fields, given, require


def _source(type: str, fields: Table) -> Table:
    usual = {"async_load_data": False, "data_ratio": 1, "is_main_data": True, "usage_ratio": 1.0}
    data = usual | given(type=type, **fields)
    check_fields("DataConfig", data, "The data source")
    return data


def SimpleData(files: str | None = None, feat_dim: int | None = None, **fields: Any) -> Table:
    """Text files of a label and its features a line."""
    return _source("simple", {"files": files, "feat_dim": feat_dim, **fields})


def PyData(files: str | None = None, type: str = "py", **fields: Any) -> Table:
    """A Python provider of the first kind."""
    return _source(type, {"files": files, "load_data_args": "", **fields})


def ProtoData(files: str | None = None, type: str = "proto", **fields: Any) -> Table:
    """Binary files of samples."""
    names = {"file_group_queue_capacity": "queue_capacity"}
    names |= {name: name for name in ("load_file_count", "load_thread_num")}
    group = given(**{own: fields.pop(name, None) for name, own in names.items()})
    return _source(type, {"files": files, "file_group_conf": group or None, **fields})


def _record(field: str, data: Any, async_load_data: bool | None) -> None:
    require(isinstance(data, dict), f"A data source is such as PyData(...), not {data!r:.80}.")
    own = given(for_test=field == "test_data_config", async_load_data=async_load_data)
    CURRENT.get().trainer[field] = data | own


def TrainData(data_config: Table, async_load_data: bool | None = None) -> None:
    """Record the source of training data."""
    _record("data_config", data_config, async_load_data)


def TestData(data_config: Table, async_load_data: bool | None = None) -> None:
    """Record the source of test data."""
    _record("test_data_config", data_config, async_load_data)


def _providers(type: str, lists: tuple[Any, Any], module: Any, obj: Any, args: Any) -> None:
    for index, (files, record) in enumerate(zip(lists, (TrainData, TestData), strict=True)):
        if files is None:
            continue
        provider, function, arguments = (
            value[index] if isinstance(value, list | tuple) and len(value) == 2 else value
            for value in (module, obj, "" if args is None else args)
        )
        data = PyData(
            # Paddle wrote a list of names into a file of this name, for its provider to read.
            ("train.list", "test.list")[index] if isinstance(files, list | tuple) else files,
            type,
            load_data_module=getattr(provider, "__name__", provider),
            load_data_object=getattr(function, "__name__", function),
            load_data_args=arguments if isinstance(arguments, str) else pickle.dumps(arguments, 0),
        )
        record(data)


def define_py_data_sources2(
    train_list: Any, test_list: Any, module: Any, obj: Any, args: Any = None
) -> None:
    """Record Paddle's data provider. The last three may be pairs, for training and for tests."""
    _providers("py2", (train_list, test_list), module, obj, args)


def define_py_data_sources(
    train_list: Any,
    test_list: Any,
    module: Any,
    obj: Any,
    args: Any = None,
    train_async: bool = False,
) -> None:
    """As `define_py_data_sources2`, for providers of the first kind."""
    _providers("py", (train_list, test_list), module, obj, args)
    CURRENT.get().trainer.get("data_config", {})["async_load_data"] = train_async
