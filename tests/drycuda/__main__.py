from tests.drycuda.launcher import main

main()
