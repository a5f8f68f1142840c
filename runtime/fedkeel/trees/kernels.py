"""The two loops over a site's rows, compiled by numba. They check no index, so `rows.py` does that."""

import numba

from fedkeel.tensors.dtypes import Array


@numba.njit(nogil=True)
def descend(
    slots: Array, features: Array, left_children: Array, goes_left: Array, node_of_row: Array
) -> None:
    """Move each row from its node down to a leaf."""
    for row in range(len(node_of_row)):
        node = node_of_row[row]
        while features[node] >= 0:
            node = left_children[node] + 1 - goes_left[node, slots[row, features[node]]]
        node_of_row[row] = node


@numba.njit(nogil=True)
def add_up(slots: Array, starts: Array, gradients: Array, hessians: Array, into: Array) -> None:
    """Add the rows' gradients, hessians and number to a histogram, which has three values for each slot."""
    for row in range(len(slots)):
        gradient = gradients[row]
        hessian = hessians[row]
        for feature in range(slots.shape[1]):
            # With an unsigned index, numba does not test for a negative one.
            slot = numba.uint64(starts[feature] + slots[row, feature])
            into[slot, 0] += gradient
            into[slot, 1] += hessian
            into[slot, 2] += 1
