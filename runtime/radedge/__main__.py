from radedge.cli.app import main

main()
