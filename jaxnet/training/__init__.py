"""Training: one compiled step, and the host code that feeds, records and saves it.

To follow a plain `fit`, read these in turn:

1. `fit.py`, whose body is the stages below.
2. `job.py` says what is to be trained: it reads the data (`data.py`, `targets.py`) and makes the step
   (`step.py`).
3. `plan.py` makes every choice about speed and memory. `runtime/batching.py` says which batches are padded.
4. `loop.py` takes chunks of steps from `feeds.py`, runs them through `compiled.py`, and records the results
   in `history.py`.

Each other file serves one option, and can wait until that option matters.
"""
