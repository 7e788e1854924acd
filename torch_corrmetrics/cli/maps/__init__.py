"""The commands that score shape correspondences.

`dataset_index` finds each pair's files, `metric_plan` selects the metrics, `scoring` feeds them from `truth_reader` and
`prediction_reader`, and `run` assembles the report. `map` is `dataset` with one pair.
"""
