"""Made-up incidents, saved as the coordinator saves them."""

from dataclasses import replace

from stallwatch.incidents import files as store
from stallwatch.wire import saved

FIRST, SECOND = "20261225T051233Z-a1b2", "20261225T061233Z-c3d4"


def save(state, incident, evidence, name=FIRST):
    keeper = store.Store(state)
    keeper.write_document(store.INCIDENTS, replace(incident, id=name).document())
    keeper.write(store.INCIDENTS, name, store.EVIDENCE, saved.pack(evidence))
    return keeper.folder(store.INCIDENTS, name)
