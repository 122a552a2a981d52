import sys

if sys.platform == "win32":
    sys.exit("error: these recipes need Linux or macOS. On Windows, install and run them in WSL")
