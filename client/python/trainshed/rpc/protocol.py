"""The messages of trainshed.v1, and how they become records.

They are built from a descriptor set, because generated code refuses a protobuf older than the
protoc that made it, and TensorFlow pins an old one. The pool is private, so that nothing here can
collide with another package's messages.
"""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta, timezone
from importlib import resources
from typing import Any, TypeVar

from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    duration_pb2,
    message_factory,
    timestamp_pb2,
)

from trainshed import records

# An instance of a class that exists only at run time.
Message = Any
Record = TypeVar("Record")

_EPOCH = datetime.fromtimestamp(0, timezone.utc)


def _load_files(pool: Any) -> Iterator[Any]:
    for module in (duration_pb2, timestamp_pb2):
        yield pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    content = (resources.files("trainshed.rpc") / "protocol.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(content).file:
        yield pool.AddSerializedFile(file.SerializeToString())


def _make_classes(messages: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for message in messages:
        yield message.full_name, message_factory.GetMessageClass(message)
        yield from _make_classes(message.nested_types)


_POOL: Any = descriptor_pool.DescriptorPool()
# All are made now and kept. Protobuf itself holds a class only weakly, and a thread that looks one
# up while the garbage collector is taking it apart crashes the process.
_CLASSES = dict(
    _make_classes(
        message for file in _load_files(_POOL) for message in file.message_types_by_name.values()
    )
)
_METHODS = {
    method.name: method
    for service in ("JobService", "BlobService", "ChannelService", "FileService")
    for method in _POOL.FindServiceByName(f"trainshed.v1.{service}").methods
}


def message_class(name: str) -> Any:
    return _CLASSES[f"trainshed.v1.{name}"]


def method_path(method: str) -> str:
    return f"/{_METHODS[method].containing_service.full_name}/{method}"


def enum_number(enum: str, word: str) -> int:
    """Raises ValueError for a word that the enum lacks."""
    values = _POOL.FindEnumTypeByName(f"trainshed.v1.{enum}").values
    numbers = {_enum_word(value.type, value.number): value.number for value in values[1:]}
    if word not in numbers:
        raise ValueError(f"{word!r} is not one of {', '.join(numbers)}")
    return int(numbers[word])


def _enum_word(enum: Any, number: int) -> str:
    value = enum.values_by_number.get(number)  # A newer server may know more of them.
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return str(value.name).removeprefix(prefix).lower() if value else "unknown"


def _plain(field: Any, value: Any) -> Any:
    if field.enum_type:
        return _enum_word(field.enum_type, value)
    if not field.message_type:
        return value
    if field.message_type.name == "NamedPath":
        return records.NamedPath(value.name, decode_path(value.path))
    if field.message_type.name == "Duration":
        return value.seconds + value.nanos / 1e9
    if field.message_type.name == "Timestamp":
        return _EPOCH + timedelta(seconds=value.seconds, microseconds=value.nanos // 1000)
    return to_record(getattr(records, field.message_type.name), value)


def to_record(kind: type[Record], message: Message, **given: Any) -> Record:
    """Fills each field of a dataclass that is not `given` from the message's of the same name."""
    for wanted in dataclasses.fields(kind):  # type: ignore[arg-type]
        if wanted.name in given:
            continue
        field = message.DESCRIPTOR.fields_by_name[wanted.name]
        value = getattr(message, wanted.name)
        if hasattr(value, "extend"):
            given[wanted.name] = tuple(_plain(field, item) for item in value)
        elif field.has_presence and not message.HasField(wanted.name):
            given[wanted.name] = None
        else:
            given[wanted.name] = _plain(field, value)
    return kind(**given)


def to_status(job: Message) -> records.JobStatus:
    command = tuple(decode_path(word) for word in job.spec.command)
    checkout = None
    if job.spec.HasField("checkout"):
        changed = tuple(map(decode_path, job.spec.checkout.changed))
        checkout = to_record(records.Checkout, job.spec.checkout, changed=changed)
    return to_record(
        records.JobStatus,
        job,
        command=command,
        checkout=checkout,
        has_terminal=job.spec.HasField("terminal"),
        nodes=job.spec.nodes or 1,
        unplanned=job.spec.unplanned,
        group=job.spec.run.group,
        point=job.spec.run.point,
        parameters={each.name: each.value for each in job.spec.run.parameters},
    )


def to_group_status(group: Message) -> records.GroupStatus:
    return to_record(records.GroupStatus, group, command=tuple(map(decode_path, group.command)))


def to_device(device: Message) -> records.Device:
    others = None if device.use_unknown else device.others_bytes
    return to_record(
        records.Device, device, others_bytes=others, total_bytes=device.total_bytes or None
    )


def decode_path(path: bytes) -> str:
    try:
        return os.fsdecode(path)
    except UnicodeDecodeError:  # Windows has no name for bytes that are not UTF-8.
        return path.decode(errors="backslashreplace")
