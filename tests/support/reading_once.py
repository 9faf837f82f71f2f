"""A worker for `launching`, in which only the first process can read the data."""

import os

import workers
from qat.data.sources import Source


def train(settings):
    if os.environ["RANK"] != "0":
        del Source.read
    return workers.train(settings)
