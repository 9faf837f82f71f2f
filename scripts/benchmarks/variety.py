"""How varied the text is that a model samples, and how much of real text it covers.

python scripts/benchmarks/variety.py wiki.test.raw
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from common import float_model, windows

from qat.data.openings import openings
from qat.data.sampling import sampled_text

# So many rows of 256 tokens make the text of a long run, 8M tokens.
OPENINGS = 2**15


def ngrams(row: Sequence[int], size: int) -> Iterator[tuple[int, ...]]:
    for end in range(size, len(row) + 1):
        yield tuple(row[end - size : end])


def shared_between_rows(rows: list[list[int]], size: int) -> float:
    """Return the share of the n-grams that another row has too."""
    rows_with = Counter(ngram for row in rows for ngram in set(ngrams(row, size)))
    return sum(count for count in rows_with.values() if count > 1) / rows_with.total()


def covered(real: list[list[int]], rows: list[list[int]], size: int) -> float:
    """Return the share of the n-grams of real text that occur in the rows."""
    known = {ngram for row in rows for ngram in ngrams(row, size)}
    found = [ngram in known for row in real for ngram in ngrams(row, size)]
    return sum(found) / len(found)


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prose", help="a file of real text")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    starts = Counter(tuple(each.ids) for each in islice(openings(tokenizer, 0), OPENINGS))
    print(f"Of {OPENINGS:,} openings, {len(starts) / OPENINGS:.1%} are distinct.")
    print(f"The commonest comes {max(starts.values()):,} times.")
    print(f"They hold {len({token for ids in starts for token in ids}):,} distinct tokens.")

    rows = sampled_text(float_model(args.model), tokenizer, args.rows, args.length, 0).tolist()
    print(f"The rows hold {len({token for row in rows for token in row}):,} distinct tokens.")
    print(f"Other rows share {shared_between_rows(rows, 4):.1%} of a row's 4-grams.")
    for name, path in ("prose", args.prose), ("code", argparse.__file__):
        real = [window[0].tolist() for window in windows(path, 512, 64, args.model)]
        tokens, pairs = covered(real, rows, 1), covered(real, rows, 2)
        print(
            f"Of real {name}, they cover {tokens:.1%} of the tokens and {pairs:.1%} of the pairs."
        )


if __name__ == "__main__":
    main()
