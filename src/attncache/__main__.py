from attncache.cli.app import main

main()
