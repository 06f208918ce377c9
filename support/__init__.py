"""Infrastructure for the scripts. The method, in the parent directory, can be read without it.

Options, errors, atomic writes          cli, utils
Audio files and clip tables             audio, clip_tables
A dataset and its manifest              datasets, download
Audio -> cache -> batches               extraction, cache, segments
Starting, resuming and finishing a run  runs, snapshots
The files in a run directory            records, model_files, checkpoints
Finished runs -> printed tables         results, tables, published
The GPU                                 devices, compiler
"""
