"""Files, videos, cameras and URLs as frames. This package calls no model and imports no torch."""
