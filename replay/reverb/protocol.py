"""The part of Reverb 0.14's gRPC protocol that Troupe uses, declared without TensorFlow."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "/deepmind.reverb.ReverbService/"
UINT8 = 4

# Each field is "number name type"; a star marks a repeated one.
_MESSAGES = {
    "Dim": "1 size int64",
    "Shape": "2 dim *Dim",
    "Tensor": "1 dtype int32, 2 shape Shape, 4 content bytes",
    "Tensors": "1 tensors *Tensor",
    "Range": "1 episode_id uint64, 2 start int32, 3 end int32",
    "Chunk": "1 key uint64, 2 range Range, 5 data Tensors, 6 tensor_count int32, 7 uncompressed_size int64",
    "Slice": "1 chunk_key uint64, 2 offset int32, 3 length int32, 4 index int32",
    "Column": "1 slices *Slice, 2 squeeze bool",
    "Trajectory": "1 columns *Column",
    "Item": "1 key uint64, 2 table string, 5 priority double, 8 trajectory Trajectory",
    "InsertRequest": "1 chunks *Chunk, 2 items *Item, 3 keep_chunk_keys *uint64",
    "InsertResponse": "1 keys *uint64",
    "Timeout": "1 milliseconds int64",
    "SampleRequest": "1 table string, 2 count int64, 3 timeout Timeout",
    "Priority": "1 key uint64, 2 priority double",
    "MutateRequest": "1 table string, 2 updates *Priority",
    "CallCount": "2 completed int64",
    "Limiter": "5 inserts CallCount, 6 samples CallCount",
    "TableInfo": "5 limiter Limiter, 7 size int64, 8 name string",
    "InfoResponse": "1 birth bytes, 2 tables *TableInfo",
    "CheckpointResponse": "1 path string",
    # A response of samples, with singular and repeated swapped. Protobuf merges the repeats of a singular
    # message, so this parses into one list per field, and Python never touches an entry.
    "MergedTensor": "4 contents *bytes",
    "MergedTensors": "1 tensor MergedTensor",
    "MergedChunk": "1 keys *uint64, 5 data MergedTensors",
    "MergedItem": "1 keys *uint64, 5 priorities *double",
    "MergedInfo": "1 item MergedItem, 2 probabilities *double",
    "MergedEntry": "1 info MergedInfo, 2 chunk MergedChunk, 3 completed *bool",
    "MergedResponse": "1 entry MergedEntry",
}


def _declare() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="reverb.proto", package="reverb", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".reverb.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    declared = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(kind) for name, kind in declared.message_types_by_name.items()}


MESSAGES = _declare()
