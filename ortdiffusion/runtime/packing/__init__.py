"""Packs: the part of an export that one provider needs, with a model card."""
