from streambank.cli import main

main()
