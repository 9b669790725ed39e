"""The H100's products: CUDA C++ on its tensor copy engine and its warpgroup matrix instructions."""
