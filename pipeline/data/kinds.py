"""The kinds of data file, by suffix. Stage options use this, so it stays free of torch."""

ARRAY_SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".safetensors")
TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
)
