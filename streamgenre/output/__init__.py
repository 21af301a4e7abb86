"""Output formats: text lines, tables, exports, plots and WAV files."""
