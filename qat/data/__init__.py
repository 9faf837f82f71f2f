"""This package turns users' files and hub data sets into batches.

The data of a language model passes through these modules, in this order:

1. `sources` reads rows and documents, with `discovery`, `decoding`, `tables` and `json_rows`.
2. `samples` decides what each row means, with `columns`, `messages`, `marks` and `templates`.
3. `tokens` tokenizes the samples, and flags the tokens that are learned.
4. `corpus` packs the tokens into rows, in a temporary file.
5. `text` divides the rows into `Splits`.

Text that the model writes itself takes the place of the first three. It follows `openings`, or for
`own_answers` the data's `prompts`, and goes through `sampling` to `generation` or `vllm_engine`.

The other tasks read separate examples, through `rows`.
"""
