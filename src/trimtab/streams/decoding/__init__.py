"""Decoding of users' Kafka records into blocks.

`mapping` and `bindings` say what to read. A batch of records then passes through `documents` (parse), `extraction`
(apply the paths), `validation` (check the values and build tables) and `reorder_buffer` (order by event time).
`decoders` runs these steps. `object_structs` is the fast path of `documents` for plain JSON.
"""
