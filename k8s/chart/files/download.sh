# Fills the model volume. Each download is four arguments: FILES NAME REVISION MARKER.
# A marker file records that a download is complete. Within one, `hf` resumes where it stopped.
while [ $# -gt 0 ]; do
    files=$1 name=$2 revision=$3 marker=$4
    shift 4
    if [ -e "$marker.$files" ]; then
        echo "Already here: the $files of $name at $revision"
    elif [ "$files" = tokenizer ]; then
        hf download "$name" --revision "$revision" --include tiktoken.model --include 'tokenizer*' \
            --include config.json --include '*.py'
        touch "$marker.tokenizer"
    else
        hf download "$name" --revision "$revision"
        touch "$marker.tokenizer" "$marker.weights"
    fi
done
