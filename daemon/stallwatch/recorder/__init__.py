"""Reads dumps of PyTorch's Flight Recorder, the buffer in which each rank keeps an entry for its latest operations.

A dump is untrusted, so the first steps run in a child process with limits (reader.py starts it, worker.py is it):

    decode.py      bytes (pickle or JSON) -> the dictionary that PyTorch wrote
    folding.py     a quicker way to do that for PyTorch's pickles, where most entries repeat an earlier one
    table.py       that dictionary -> a table of plain values, using dialects/ for what differs between backends
    recording.py   tables -> the model's entries, back in the parent process

folder.py does all this for a folder of dumps. export.py writes dumps that PyTorch's own tool can read.
"""
