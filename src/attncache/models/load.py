"""Register `Features` with `torch.export`. Import this before loading an exported student."""

from torch.utils._pytree import _register_namedtuple  # torch has no public equivalent

from attncache.models.student import Features

_register_namedtuple(Features, serialized_type_name="attncache.Features")
