"""Why a result or a file is wrong."""
