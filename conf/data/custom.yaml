# Your own samples. Use with: data=custom data.path=x.npz data.label=y
path: null        # .npz, .npy, .pt, .safetensors; a folder of images or audio; .txt, .csv, .tsv, .jsonl, .parquet
factory: null     # or the dotted path of a function that returns an iterable of batches
calibration_path: null  # separate samples for calibration and tuning. All of `path` is then scored
label: null       # the name or position of the labels, if there are any
ignore_label: null  # a label to skip. Negative labels are skipped anyway. null: 255 in masks
batch_size: null  # null: 32 for a file, or the size of a factory's first batch
limit: null       # the most samples to read from each split
preprocess: null  # how to prepare images, text or audio. null: what comes with the model
image_size: null  # the shorter side or [height, width], for a Hugging Face image processor
classes: null     # the labels in the order of the model's outputs. null: the model's class names
text: null        # the column that holds the text, or two columns for pairs
pairs: null       # encode a pair's texts `apart` or `together`. null: apart for an embedding model
prompt: null      # text to put before each text. null: an embedding model's default prompt
max_length: null  # cut or pad every text to this many tokens. A language model's window is 512 by default
encoding: null    # the encoding of a text file, if it cannot be detected
header: null      # the line of a CSV file that names its columns, or false if there is none
inputs: null      # the arrays or columns that the model takes, in the order of its inputs
items: null       # what a list in a .pt file holds: samples, batches or inputs
bit_depth: null   # how many bits the values of 16- or 32-bit images use, such as 12
