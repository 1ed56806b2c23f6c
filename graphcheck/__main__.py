from graphcheck.cli import main

main()
