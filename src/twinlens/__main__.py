from twinlens.cli import main

main()
