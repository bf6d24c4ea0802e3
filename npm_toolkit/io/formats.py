"""Formats that are not read, known by their names, so that none is mistaken for text."""

from pathlib import Path

_UNPACK = "Unpack it, and pass the file with the table"
_EXPORT = "Save the table as CSV or Parquet"
_SAVE_ARRAY = "Save the matrix as .npy, .npz or .mtx"
_UNREAD = {
    ".tar .tgz .tbz2 .txz": ("a tar archive", _UNPACK),
    ".7z .rar .zst .lz4 .z": ("compressed in a format", _UNPACK),
    ".mat": ("a MATLAB file", _SAVE_ARRAY),
    ".h5 .hdf5 .hdf .h5ad .loom": ("an HDF5 file", _SAVE_ARRAY),
    ".nc": ("a NetCDF file", _SAVE_ARRAY),
    ".pt .pth .safetensors": ("a file of tensors", _SAVE_ARRAY),
    ".pkl .pickle .joblib": ("a Python pickle", _EXPORT),
    ".rds .rda .rdata": ("an R data file", _EXPORT),
    ".sav .zsav .por": ("an SPSS file", _EXPORT),
    ".dta": ("a Stata file", _EXPORT),
    ".sas7bdat .xpt": ("a SAS file", _EXPORT),
    ".feather .arrow .ipc": ("an Arrow or Feather file", _EXPORT),
    ".orc .avro": ("an ORC or Avro file", _EXPORT),
    ".db .sqlite .sqlite3 .duckdb .mdb .accdb": ("a database", _EXPORT),
    ".arff": ("a Weka ARFF file", _EXPORT),
    ".svm .libsvm .svmlight": ("an SVMlight file", _SAVE_ARRAY),
    ".xlsb .numbers": ("a kind of workbook", "Save it as .xlsx or CSV"),
    ".gml .graphml .gexf": ("a graph in markup", "Save it as an edge list"),
    ".xml .html .htm .pdf .doc .docx": ("a document", _EXPORT),
    ".png .jpg .jpeg .tif .tiff": ("an image", _SAVE_ARRAY),
}


def refuse_unread(path: Path, suffix: str) -> None:
    """Stop if `suffix`, which is the file's own or that of what it packs, belongs to such a format."""
    for suffixes, (kind, advice) in _UNREAD.items():
        if suffix in suffixes.split():
            raise ValueError(f"{path} is {kind} ({suffix}) that cannot be read. {advice}.")
