"""Signal processing: resampling, spectra, features, running statistics and anomaly detection. It does no I/O."""
