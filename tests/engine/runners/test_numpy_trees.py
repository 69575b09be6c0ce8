"""mlx-lm's caches leave MLX as NumPy arrays, and come back the same."""

import mlx.core as mx
import pytest

from mlx_notebook.engine.runners.mlx_lm.numpy_trees import from_arrays, to_arrays


def test_nesting_plain_values_and_each_type_of_array_come_back():
    numbers = mx.array([[1.5, -3e-3], [7, 0]])
    arrays = [numbers.T.astype(dtype) for dtype in (mx.float32, mx.float16, mx.bfloat16, mx.int64)]
    tree = {3: (arrays, None, 24), 5: {"full": True, "offset": mx.array(9)}}
    rebuilt = from_arrays(to_arrays(tree))
    assert repr(rebuilt) == repr(tree)
    assert all(mx.array_equal(*pair) for pair in zip(rebuilt[3][0], arrays, strict=True))


def test_an_object_that_could_not_be_rebuilt_is_refused():
    with pytest.raises(TypeError, match="holds a set"):
        to_arrays({0: [{1}]})
