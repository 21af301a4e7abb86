"""The tagger: musicnn, pruned, quantised and fine-tuned."""
