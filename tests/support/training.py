"""A downstream flow that writes down what it opened."""

import json
import os
from pathlib import Path

from prefect import flow

import latentmill


@flow
def train(uri: str):
    cache = latentmill.open(uri)
    with Path(os.environ["TRAINING_LOG"]).open("a") as log:
        print(json.dumps([cache.uri, len(cache)]), file=log)
