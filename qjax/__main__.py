from qjax.cli import main

main()
