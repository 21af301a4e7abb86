"""The kind head, which classifies each second as music, speech or noise."""
