"""Makes the `AutoModel` classes open an adapter that holds its own base, wherever its folder is.

Transformers would look for the base from the working directory. Importing this module wraps each
class's `from_pretrained`, which passes everything else on as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers.models.auto import modeling_auto

from qat.integrations.loading import base_inside, with_adapter


def _wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def from_pretrained(
        cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        base = base_inside(pretrained_model_name_or_path, kwargs)
        if base is not None:
            return with_adapter(cls, base, pretrained_model_name_or_path, args, kwargs)
        return original(cls, pretrained_model_name_or_path, *args, **kwargs)

    return from_pretrained


# Each class has its own copy of the method, so wrapping that of their base class would not do.
for _name, _class in vars(modeling_auto).items():
    if _name.startswith("AutoModel") and "from_pretrained" in vars(_class):
        _class.from_pretrained = classmethod(_wrapped(_class.from_pretrained.__func__))
